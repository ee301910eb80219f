//! What code says about a job, and the cancel flag.

use std::ffi::{c_char, c_int};

use rankwire::socket::sync::ForkSafe;
use rankwire::{Cancel, Config, Result};

use crate::argument::{optional_text, required, text};
use crate::error::boundary;
use crate::handle;

/// Settings from code, which beat the environment and nccl.conf. A call copies what it needs, so a
/// config may be changed or freed afterwards. NULL stands for an empty one.
pub struct rankwire_config(ForkSafe<Config>);

/// A flag that ends waits with RANKWIRE_CANCELLED for as long as it is set, like NCCL's abort flag.
/// It harms nothing: clear it, and make the same call again.
pub struct rankwire_cancel(Cancel);

/// Makes a config that leaves everything to the environment.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_config_new(config: Option<&mut *mut rankwire_config>) -> c_int {
    boundary(|| {
        let config = required(config, "config")?;
        *config = handle::new(rankwire_config(ForkSafe::default()));
        Ok(())
    })
}

/// Sets a setting by the name of its variable, such as "RANKWIRE_TIMEOUT" or "NCCL_SOCKET_IFNAME".
/// "" unsets it. A wrong name or value is RANKWIRE_BAD_SETTING at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_config_set(
    config: *mut rankwire_config,
    name: *const c_char,
    value: *const c_char,
) -> c_int {
    boundary(|| {
        // SAFETY: the caller passes C strings.
        let (name, value) = unsafe { (text(name, "name")?, text(value, "value")?) };
        handle::get(config)?.0.with(|config| config.set(name, value))
    })
}

/// Names the join, to keep it apart from others that overlap with it at the same address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_config_set_name(
    config: *mut rankwire_config,
    name: *const c_char,
) -> c_int {
    boundary(|| {
        // SAFETY: the caller passes a C string.
        let name = unsafe { text(name, "name") }?;
        change(config, |config| config.name(name))
    })
}

/// Says that all ranks are on this host, whatever a launcher around them says.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_config_set_one_host(config: *mut rankwire_config) -> c_int {
    boundary(|| change(config, Config::one_host))
}

/// Puts every wait of what is made with this config under `cancel`.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_config_set_cancel(
    config: *mut rankwire_config,
    cancel: *const rankwire_cancel,
) -> c_int {
    boundary(|| {
        let cancel = handle::get(cancel)?.0.clone();
        change(config, |config| config.cancel(cancel))
    })
}

/// Makes the join fail with RANKWIRE_SETTINGS_MISMATCH unless every rank gives `name` this `value`.
/// A NULL value stands for that of the variable `name`, in the environment or nccl.conf.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_config_must_agree(
    config: *mut rankwire_config,
    name: *const c_char,
    value: *const c_char,
) -> c_int {
    boundary(|| {
        // SAFETY: the caller passes C strings.
        let (name, value) = unsafe { (text(name, "name")?, optional_text(value, "value")?) };
        change(config, |config| match value {
            Some(value) => config.must_agree(name, value),
            None => config.must_agree_on_variable(name),
        })
    })
}

/// Frees a config.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_config_free(config: *mut rankwire_config) -> c_int {
    handle::free(config)
}

/// Makes a flag that is clear.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_cancel_new(cancel: Option<&mut *mut rankwire_cancel>) -> c_int {
    boundary(|| {
        let cancel = required(cancel, "cancel")?;
        *cancel = handle::new(rankwire_cancel(Cancel::new()));
        Ok(())
    })
}

/// Sets the flag, and wakes whoever waits under it. Any thread may, but no signal handler.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_cancel_set(cancel: *mut rankwire_cancel) -> c_int {
    boundary(|| handle::get(cancel).map(|cancel| cancel.0.set()))
}

/// Clears the flag.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_cancel_clear(cancel: *mut rankwire_cancel) -> c_int {
    boundary(|| handle::get(cancel).map(|cancel| cancel.0.clear()))
}

/// Frees the handle. What was made under the flag keeps it as it is.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_cancel_free(cancel: *mut rankwire_cancel) -> c_int {
    handle::free(cancel)
}

/// The config behind a handle that may be NULL. Every way into the library passes here.
pub(crate) fn config_of(config: *const rankwire_config) -> Result<Config> {
    rankwire::log::enable();
    Ok(handle::optional(config)?.map_or_else(Config::new, |config| config.0.with(|it| it.clone())))
}

fn change(config: *const rankwire_config, change: impl FnOnce(Config) -> Config) -> Result<()> {
    handle::get(config)?.0.with(|config| *config = change(std::mem::take(config)));
    Ok(())
}
