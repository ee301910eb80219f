//! The installed files, and the whole C API under valgrind.

use std::collections::BTreeSet;

use rankwire::Cause;
use rankwire_tests::Lab;

use super::{C99, CPP17, Installed, SHARED, STATIC, launch};

/// Rust's standard library keeps one block for the main thread, which valgrind calls possibly lost.
const VALGRIND: &str = "valgrind --quiet --error-exitcode=99 --fair-sched=yes --leak-check=full \
    --show-leak-kinds=definite,indirect --errors-for-leak-kinds=definite,indirect";

fn run_suite(name: &str, compiler: &str, libraries: &str) {
    let (installed, lab) = (Installed::get(), Lab::new());
    let suite = installed.build(name, compiler, "tests/c/*.c", libraries);
    let suite = lab.cluster(1)[0].program(suite);
    assert_eq!(suite.clone().under(VALGRIND).run().assert_ok().stdout, "passed\n");
    // Valgrind takes the tags from ring's AES-GCM assembly for undefined. Its other checks stay on.
    let encrypted = suite.arg("encryption").under(&format!("{VALGRIND} --undef-value-errors=no"));
    assert_eq!(encrypted.run().assert_ok().stdout, "passed\n");
}

#[test]
#[ignore = "needs root and valgrind"]
fn the_api_works_from_c99_with_the_shared_library() {
    run_suite("api-c", C99, SHARED);
}

#[test]
#[ignore = "needs root and valgrind"]
fn the_api_works_from_cpp17_with_the_static_library() {
    run_suite("api-cpp", CPP17, STATIC);
}

#[test]
#[ignore = "needs root and valgrind"]
fn the_example_runs_across_hosts_as_static_c_and_shared_cpp() {
    let (installed, lab) = (Installed::get(), Lab::new());
    let hosts = lab.cluster(2);
    let source = "crates/capi/examples/hello.c";
    let mut job = launch(&hosts, 1, &installed.build("hello-c", C99, source, STATIC));
    job.ranks[1] =
        launch(&hosts, 1, &installed.build("hello-cpp", CPP17, source, SHARED)).ranks.remove(1);
    let ranks = job.map(|_, rank| rank.under(VALGRIND)).run_ok();
    let line = format!("rank 1 of 2 is local rank 0 on host 1; rank 0 has pid {}\n", ranks[0].pid);
    assert_eq!(ranks[1].stdout, line);
    assert!(!installed.shell("readelf -d hello-c").contains("librankwire"));
    assert!(installed.shell("readelf -d hello-cpp").contains("[librankwire.so.0]"));
}

#[test]
#[ignore = "needs CMake"]
fn cmake_finds_both_libraries_in_a_prefix_that_has_moved() {
    let installed = Installed::get();
    let output = installed.shell(
        r#"mkdir 'moved prefix'; cp -a lib include 'moved prefix'
        cmake -S "$REPO/crates/capi/examples" -B cmake -DCMAKE_PREFIX_PATH="$PWD/moved prefix" >&2
        cmake --build cmake >&2
        for program in cmake/hello{,-static}; do
            RANK=0 WORLD_SIZE=1 $program | cut -d ' ' -f 1-4
            ldd $program | grep -c 'moved prefix/lib/librankwire.so.0' || true
        done"#,
    );
    assert_eq!(output, "rank 0 of 1\n1\nrank 0 of 1\n0\n");
}

#[test]
#[ignore = "needs binutils"]
fn both_libraries_export_what_the_header_declares_and_the_tests_call() {
    let installed = Installed::get();
    let names = |line| -> BTreeSet<String> {
        installed.shell(line).split_whitespace().map(String::from).collect()
    };
    let declared = names(r"grep -oP '^\w[^(]*\K\brankwire_\w+(?=\()' include/rankwire.h");
    assert!(declared.contains("rankwire_init"));
    assert_eq!(names("nm --dynamic --defined-only -j lib/librankwire.so"), declared);
    assert_eq!(names("nm --extern-only --defined-only -j lib/librankwire.a"), declared);
    let plugin = names("nm --dynamic --defined-only -j lib/nvshmem_bootstrap_rankwire.so");
    assert_eq!(Vec::from_iter(plugin), ["nvshmemi_bootstrap_plugin_init"]);

    let called = names(
        r#"cc -E -P -Iinclude "$REPO"/tests/c/*.c | grep -oP '^\s.*' | grep -oP 'rankwire_\w+(?=\()'"#,
    );
    assert_eq!(Vec::from_iter(declared.difference(&called)), [""; 0]);
}

#[test]
fn the_header_has_every_cause() {
    let header = include_str!("../../../crates/capi/include/rankwire.h");
    for cause in Cause::ALL {
        let name = cause.name().to_uppercase().replace('-', "_");
        assert!(header.contains(&format!("RANKWIRE_{name} = {},", cause.code())), "{cause}");
    }
}
