use rankwire::Cause;
use rankwire::store::{MAX_KEY, MAX_VALUE, Store, is_timeout};

use super::*;

const LINGER: Duration = Duration::from_secs(20);

fn alone(test: impl Fn(Store) + Sync) {
    job(1, |group| test(Store::open(&group).unwrap()));
}

#[test]
fn it_answers_as_tcp_store_does() {
    alone(|store| {
        let swap = |expected, desired| store.compare_set("b", expected, desired).unwrap();
        assert_eq!(
            [swap("x", "y"), swap("", "y"), swap("", "z"), swap("y", "z")].concat(),
            b"xyyz"
        );
        (0..2).for_each(|_| store.append("", "ab").unwrap());
        assert_eq!(store.multi_get(&["", "b", ""]).unwrap().concat(), b"ababzabab");
        assert_eq!([0; 2].map(|_| store.delete_key("").unwrap()), [true, false]);
        for (text, sum) in [(" 12", 13), ("12abc", 13), ("+3", 4), ("-1", 0)] {
            store.set("n", text).unwrap();
            assert_eq!((store.add("n", 1), store.get("n")), (Ok(sum), Ok(sum.to_string().into())));
        }
        assert_eq!(store.add("b", 1).unwrap_err().cause, Cause::InvalidArgument);

        ["1", "2"].iter().for_each(|item| store.queue_push("q", item).unwrap());
        assert_eq!((store.num_keys(), store.queue_len("q")), (Ok(2), Ok(2)));
        assert_eq!((store.check(&["q", "b"]), store.delete_key("q")), (Ok(true), Ok(false)));
        let pops = [0; 3].map(|_| store.queue_try_pop("q").unwrap());
        assert_eq!(pops, [Some("1".into()), Some("2".into()), None]);
        assert_eq!((store.check(&["b", "q"]), store.check(&[""; 0])), (Ok(false), Ok(true)));
        let mut keys = store.keys().unwrap();
        keys.sort();
        assert_eq!(keys, [b"b", b"n"]);
    });
}

#[test]
fn ranks_swap_addresses_and_rank_zero_serves_until_all_have_closed() {
    job(8, |group| {
        let [store, other] = [0; 2].map(|_| Store::open(&group).unwrap());
        let value = |rank: u32| pattern(rank, rank as usize * 20_000);
        store.set(group.rank().to_string(), value(group.rank())).unwrap();
        store.barrier("all", 8).unwrap();
        if group.rank() > 0 {
            std::thread::sleep(Duration::from_millis(50));
            (0..8).for_each(|rank| assert!(store.get(rank.to_string()).unwrap() == value(rank)));
            assert_eq!(other.num_keys(), Ok(0));
        }
        [&store, &other].iter().for_each(|store| store.close(LINGER).unwrap());
        assert!(store.get("0").unwrap_err().to_string().contains("the store is closed"));
    });
}

#[test]
fn a_wait_ends_with_the_write_that_completes_it() {
    alone(|store| {
        let (mut get, mut wait) =
            (store.imulti_get(&["a", "b", "a"]).unwrap(), store.iwait(&["a", "b"]).unwrap());
        let [mut first, dropped, mut second] = [0; 3].map(|_| store.iqueue_pop("q").unwrap());
        drop(dropped);
        store.set("a", "gone").unwrap();
        store.delete_key("a").unwrap();
        store.add("b", 5).unwrap();
        wait.wait().unwrap();
        assert_eq!(get.test(), Ok(None));
        store.compare_set("a", "", "x").unwrap();
        assert_eq!(get.wait().unwrap().concat(), b"x5x");
        ["1", "2"].iter().for_each(|item| store.queue_push("q", item).unwrap());
        assert_eq!([first.wait().unwrap(), second.wait().unwrap()], [b"1", b"2"]);
    });
}

#[test]
fn a_timeout_names_what_is_missing() {
    alone(|store| {
        let hasty = store.with_timeout(Duration::from_millis(10));
        store.set("there", "").unwrap();
        let many: Vec<_> = (0..10).map(|i| i.to_string()).collect();
        let errors = [
            (hasty.wait(&["there", "a\n"]).unwrap_err(), r#"for the key "a\n" ["#),
            (hasty.multi_get(&many).unwrap_err(), r#""7" and 2 more"#),
            (hasty.barrier("b", 2).unwrap_err(), r#"the barrier "b", which 1 reached"#),
            (hasty.queue_pop("q").unwrap_err(), r#"the queue "q""#),
        ];
        for (error, text) in errors {
            assert!(is_timeout(&error) && error.to_string().contains(text), "{error}");
        }
        assert_eq!(store.with_timeout(Duration::ZERO).get("there"), Ok(Vec::new()));
    });
}

#[test]
fn pops_that_time_out_on_several_threads_lose_no_item() {
    alone(|store| {
        let hasty = store.with_timeout(Duration::ZERO);
        let popped = each_rank(4, |thread| {
            let step = |_| match thread {
                0 => store.queue_push("q", "").map(|()| 0).unwrap(),
                _ => hasty.queue_pop("q").inspect_err(|it| assert!(is_timeout(it))).is_ok().into(),
            };
            (0..1000).map(step).sum::<u64>()
        });
        assert_eq!(popped.iter().sum::<u64>() + store.queue_len("q").unwrap(), 1000);
    });
}

#[test]
fn what_is_past_a_limit_is_refused() {
    alone(|store| {
        let full = vec![0; MAX_VALUE + 1];
        store.set("k", &full[1..]).unwrap();
        store.append("k", "x").unwrap();
        let errors = [
            (store.num_keys().unwrap_err(), "an earlier write"),
            (store.set("k", &full).unwrap_err(), "a value has at most"),
            (store.set(&full[..=MAX_KEY], "").unwrap_err(), "a key has at most"),
            (store.multi_get(&["k"; 1000]).unwrap_err(), "one call gives at most"),
        ];
        for (error, text) in errors {
            assert!(error.cause == Cause::LimitExceeded && error.summary.contains(text), "{error}");
        }
        assert_eq!(store.get("k").unwrap().len(), MAX_VALUE);
    });
}

#[test]
fn long_values_are_set_replaced_and_appended_to() {
    alone(|store| {
        let longest_key = pattern(9, MAX_KEY);
        for (seed, len) in (0..).zip([MAX_KEY, MAX_KEY + 1, 3 << 20, 5, 200_000]) {
            for key in [&b""[..], &longest_key] {
                let value = pattern(seed, len);
                store.set(key, &value).unwrap();
                assert!(store.get(key).unwrap() == value);
                store.append(key, "end").unwrap();
                let longer = store.get(key).unwrap();
                assert!(longer.strip_suffix(b"end") == Some(&value));
                store.recycle(longer);
            }
        }
        let [a, b] = [1, 2].map(|seed| pattern(seed, 100_000));
        let mut get = store.imulti_get(&["a", "b"]).unwrap();
        store.multi_set(&[("a", &b), ("c", &b)]).unwrap();
        store.set("a", &a).unwrap();
        store.set("b", &b).unwrap();
        assert!(get.wait().unwrap() == [a, b]);
    });
}

#[test]
fn a_write_that_the_socket_cannot_take_starts_at_once_and_arrives_though_dropped() {
    job(2, |group| {
        let value = pattern(1, 8 << 20);
        if group.rank() == 0 {
            group.barrier().unwrap();
            let store = Store::open(&group).unwrap();
            assert!(store.get("long").unwrap() == value);
            return store.close(LINGER).unwrap();
        }
        let store = Store::open(&group).unwrap();
        assert_eq!(store.iset("long", &value).unwrap().test(), Ok(None));
        group.barrier().unwrap();
        store.close(LINGER).unwrap();
    });
}

#[test]
fn a_wait_ends_when_rank_zero_closes_the_store() {
    job(2, |group| {
        let store = Store::open(&group).unwrap();
        let mut get = store.iget("never").unwrap();
        group.barrier().unwrap();
        if group.rank() == 1 {
            let error = get.wait().unwrap_err();
            assert_eq!((error.cause, error.peer.rank), (Cause::PeerExited, Some(0)), "{error}");
        }
        store.close(Duration::ZERO).unwrap();
    });
}

#[test]
fn a_pop_that_is_dropped_after_its_answer_puts_the_item_back() {
    alone(|store| {
        ["1", "2"].iter().for_each(|item| store.queue_push("q", item).unwrap());
        let (first, second) = (store.iqueue_pop("q").unwrap(), store.iqueue_try_pop("q").unwrap());
        let mut waiting = store.iqueue_pop("q").unwrap();
        assert_eq!(store.queue_len("q"), Ok(0));
        drop((first, second));
        assert_eq!([waiting.wait().unwrap(), store.queue_pop("q").unwrap()], [b"1", b"2"]);
        assert_eq!(store.queue_len("q"), Ok(0));
    });
}

#[test]
fn a_close_fails_if_a_write_is_in_doubt() {
    job(3, |group| {
        let store = Store::open(&group).unwrap();
        store.set("k", "v").unwrap();
        if group.rank() == 1 {
            store.get("k").unwrap();
        }
        group.barrier().unwrap();
        if group.rank() == 0 {
            store.close(Duration::ZERO).unwrap();
        }
        group.barrier().unwrap();
        let expected = if group.rank() == 2 { Err(Cause::PeerExited) } else { Ok(()) };
        assert_eq!(store.close(LINGER).map_err(|error| error.cause), expected);
    });
}

#[test]
fn each_store_of_a_group_that_has_several_handles_is_new() {
    job(2, |group| {
        for _ in 0..3 {
            let store = Store::open(&group.on_this_host().unwrap()).unwrap();
            assert!(store.add("opened", 1).unwrap() <= 2);
            store.close(LINGER).unwrap();
        }
    });
}

#[test]
fn a_pop_that_is_abandoned_after_its_answer_loses_no_item() {
    alone(|store| {
        store.queue_push("q", "item").unwrap();
        let pop = store.iqueue_pop("q").unwrap();
        assert_eq!(store.queue_len("q"), Ok(0));
        pop.abandon();
        assert_eq!(store.queue_try_pop("q"), Ok(Some("item".into())));
    });
}
