//! The net plugin's calls, with the arguments that all versions of the interface share.
//!
//! # Safety
//!
//! Every pointer must be null or what NCCL's interface says that it is. In particular a comm is
//! not used once it is closed, and a buffer stays valid, with no other user on the CPU, until its
//! request is done, its memory is deregistered or its comm is closed.

use std::ffi::c_int;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::OnceLock;

use rankwire_proto::{Error, Result};
use rankwire_socket::SocketSettings;
use rankwire_socket::settings::Sources;

use super::abi::{HOST_MEMORY, Logger, Opaque, PropertiesV6, Status};
use super::logger::set_logger;
use super::{status_of, without_panic};
use crate::log;
use crate::net::{Comm, Dials, HANDLE_LEN, Listening, Net, reason_to_decline};
use crate::stream::{MAX_MESSAGE_LEN, SLOTS};

/// NCCL counts the devices once and keeps their names, so they last as long as the process.
///
/// If `init` failed on a bad setting, NCCL would go on in silence with its own sockets, and perhaps
/// in the clear. So the error waits here, behind one device, for the first `listen` or `connect`.
static NET: OnceLock<Result<Net>> = OnceLock::new();

/// A request is its comm's address plus its slot, which the alignment leaves room for.
#[repr(align(32))]
struct AlignedComm(Comm);

const _: () = assert!(align_of::<AlignedComm>() >= SLOTS);

pub(super) extern "C" fn init(logger: Option<Logger>) -> Status {
    let mut declines = false;
    let status = status_of(|| {
        set_logger(logger);
        match reason_to_decline() {
            Some(reason) => {
                declines = true;
                log::warning(&reason);
            }
            None => {
                let load = || Net::new(SocketSettings::load()?, &Sources::of_process()?);
                NET.get_or_init(|| without_panic(load));
            }
        }
        Ok(())
    });
    if declines { Status::InvalidUsage } else { status }
}

pub(super) unsafe extern "C" fn devices(count: *mut c_int) -> Status {
    // SAFETY: see the module's rule.
    status_of(|| unsafe { put(count, net().map_or(1, |net| net.devices().len() as c_int)) })
}

/// What every version of the interface says of a device.
pub(super) fn properties(index: c_int) -> Result<PropertiesV6> {
    let device = net().ok().map(|net| net.device(index as usize)).transpose()?;
    let pci_path = device.and_then(|device| device.pci_path.as_deref());
    Ok(PropertiesV6 {
        name: device.map_or(c"none", |device| &device.name).as_ptr(),
        pci_path: pci_path.map_or(std::ptr::null(), |path| path.as_ptr()),
        guid: index as u64,
        ptr_support: HOST_MEMORY,
        speed: device.map_or(1000, |device| device.mbit_a_second),
        port: 0,
        latency: 0.0,
        max_comms: 65536,
        max_recvs: 1,
    })
}

pub(super) unsafe extern "C" fn listen(device: c_int, handle: Opaque, out: *mut Opaque) -> Status {
    status_of(|| {
        let (listening, bytes) = net()?.listen(device as usize)?;
        // SAFETY: see the module's rule.
        unsafe { put(handle.cast(), bytes).and_then(|()| give(out, Some(listening))) }
    })
}

pub(super) unsafe fn connect(
    dials: &Dials,
    device: c_int,
    handle: Opaque,
    out: *mut Opaque,
) -> Result<()> {
    // SAFETY: see the module's rule.
    unsafe {
        put(out, null_mut())?;
        let handle = handle.cast::<[u8; HANDLE_LEN]>().as_ref().ok_or_else(null_argument)?;
        give(out, dials.connect(net()?, device as usize, handle)?.map(AlignedComm))
    }
}

pub(super) unsafe extern "C" fn accept(listening: Opaque, out: *mut Opaque) -> Status {
    // SAFETY: see the module's rule.
    status_of(|| unsafe {
        put(out, null_mut())?;
        let listening = listening.cast::<Listening>().as_mut().ok_or_else(null_argument)?;
        give(out, listening.accept()?.map(AlignedComm))
    })
}

pub(super) unsafe extern "C" fn register(
    _comm: Opaque,
    data: Opaque,
    len: usize,
    kind: c_int,
    out: *mut Opaque,
) -> Status {
    status_of(|| {
        if kind != HOST_MEMORY {
            return Err(Error::invalid("the net plugin takes host memory only"));
        }
        // SAFETY: see the module's rule.
        unsafe { give(out, Some(data.addr()..data.addr().saturating_add(len))) }
    })
}

pub(super) unsafe extern "C" fn deregister(comm: Opaque, registration: Opaque) -> Status {
    // SAFETY: see the module's rule.
    status_of(|| unsafe {
        if let Some(memory) = take_back::<Range<usize>>(registration) {
            comm_at(comm)?.release(&memory);
        }
        Ok(())
    })
}

pub(super) unsafe fn send(comm: Opaque, data: Opaque, len: usize, out: *mut Opaque) -> Result<()> {
    // SAFETY: see the module's rule.
    unsafe {
        put(out, null_mut())?;
        let slot = comm_at(comm)?.send(&*buffer(data, len)?)?;
        put(out, request(comm, slot))
    }
}

pub(super) unsafe fn receive(
    comm: Opaque,
    count: c_int,
    data: *mut Opaque,
    len: usize,
    out: *mut Opaque,
) -> Result<()> {
    if count != 1 {
        return Err(Error::invalid(format!("a receive has 1 buffer, not {count}")));
    }
    // SAFETY: see the module's rule.
    unsafe {
        put(out, null_mut())?;
        let data = *data.as_ref().ok_or_else(null_argument)?;
        let slot = comm_at(comm)?.receive(&mut *buffer(data, len.min(MAX_MESSAGE_LEN))?)?;
        put(out, request(comm, slot))
    }
}

/// Host memory needs no flush, which a null request says.
pub(super) unsafe extern "C" fn flush(
    _comm: Opaque,
    _count: c_int,
    _data: Opaque,
    _sizes: Opaque,
    _registrations: Opaque,
    out: *mut Opaque,
) -> Status {
    // SAFETY: see the module's rule.
    status_of(|| unsafe { put(out, null_mut()) })
}

pub(super) unsafe extern "C" fn test(
    request: Opaque,
    done: *mut c_int,
    size: *mut c_int,
) -> Status {
    let slot = request.addr() % SLOTS;
    // SAFETY: see the module's rule.
    status_of(|| unsafe {
        put(done, 0)?;
        if let Some(len) = comm_at(request.wrapping_byte_sub(slot))?.test(slot)? {
            put(done, 1)?;
            if !size.is_null() {
                put(size, len as c_int)?;
            }
        }
        Ok(())
    })
}

pub(super) unsafe extern "C" fn close_comm(comm: Opaque) -> Status {
    // SAFETY: see the module's rule.
    unsafe { close::<AlignedComm>(comm) }
}

/// Drops what [`give`] gave out as a `T`.
pub(super) unsafe extern "C" fn close<T>(pointer: Opaque) -> Status {
    status_of(|| {
        // SAFETY: see the module's rule.
        drop(unsafe { take_back::<T>(pointer) });
        Ok(())
    })
}

fn net() -> Result<&'static Net> {
    let net = NET.get().ok_or_else(|| Error::invalid("the net plugin is not initialised"))?;
    net.as_ref().map_err(Error::clone)
}

fn request(comm: Opaque, slot: Option<usize>) -> Opaque {
    slot.map_or(null_mut(), |slot| comm.wrapping_byte_add(slot))
}

fn buffer(data: Opaque, len: usize) -> Result<*mut [u8]> {
    match (data.is_null(), len) {
        (_, 0) => Ok(std::ptr::slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0)),
        (true, _) => Err(null_argument()),
        _ if isize::try_from(len).is_err() => Err(Error::invalid("a size is negative")),
        _ => Ok(std::ptr::slice_from_raw_parts_mut(data.cast(), len)),
    }
}

unsafe fn comm_at<'a>(pointer: Opaque) -> Result<&'a Comm> {
    // SAFETY: see the module's rule.
    unsafe { pointer.cast::<AlignedComm>().as_ref() }.map(|comm| &comm.0).ok_or_else(null_argument)
}

/// Writes an output.
pub(super) unsafe fn put<T>(out: *mut T, value: T) -> Result<()> {
    if out.is_null() {
        return Err(null_argument());
    }
    // SAFETY: see the module's rule.
    unsafe { out.write(value) };
    Ok(())
}

/// Hands `value` over to NCCL, or a null pointer if there is none.
pub(super) unsafe fn give<T>(out: *mut Opaque, value: Option<T>) -> Result<()> {
    // SAFETY: see the module's rule.
    unsafe {
        put(out, null_mut())?;
        put(out, value.map_or(null_mut(), |value| Box::into_raw(Box::new(value)).cast()))
    }
}

unsafe fn take_back<T>(pointer: Opaque) -> Option<Box<T>> {
    // SAFETY: it came from `give`, by the module's rule.
    (!pointer.is_null()).then(|| unsafe { Box::from_raw(pointer.cast()) })
}

pub(super) fn null_argument() -> Error {
    Error::invalid("NCCL passed a null pointer to the net plugin")
}
