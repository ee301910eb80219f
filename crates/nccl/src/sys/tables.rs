//! The net plugin's tables. Each only adapts its arguments for [`net`], whose safety rule it shares.
//!
//! Every NCCL from 2.13 on loads v6, and takes v12 instead from 2.30 on.

use std::ffi::c_int;
use std::sync::LazyLock;

use super::abi::{Logger, Name, NetV6, NetV12, Opaque, PropertiesV6, PropertiesV12, Status};
use super::net::{self, give, null_argument, put};
use super::status_of;
use crate::net::{Dials, Listening};
use crate::stream::MAX_MESSAGE_LEN;

#[unsafe(export_name = "ncclNetPlugin_v6")]
static NET_V6: NetV6 = NetV6 {
    name: Name(c"rankwire".as_ptr()),
    init: net::init,
    devices: net::devices,
    get_properties: properties_v6,
    listen: net::listen,
    connect: connect_v6,
    accept: net::accept,
    reg_mr: register_v6,
    reg_mr_dma_buf: None,
    dereg_mr: net::deregister,
    isend: send_v6,
    irecv: receive_v6,
    iflush: net::flush,
    test: net::test,
    close_send: net::close_comm,
    close_recv: net::close_comm,
    close_listen: net::close::<Listening>,
};

#[unsafe(export_name = "ncclNetPlugin_v12")]
static NET_V12: NetV12 = NetV12 {
    name: Name(c"rankwire".as_ptr()),
    init: init_v12,
    devices: net::devices,
    get_properties: properties_v12,
    listen: listen_v12,
    connect: connect_v12,
    accept: accept_v12,
    reg_mr: net::register,
    reg_mr_dma_buf: None,
    dereg_mr: net::deregister,
    isend: send_v12,
    irecv: receive_v12,
    iflush: net::flush,
    test: net::test,
    close_send: net::close_comm,
    close_recv: net::close_comm,
    close_listen: net::close::<Listening>,
    get_device_mr: None,
    irecv_consumed: None,
    make_vdevice: None,
    finalize: net::close::<Dials>,
    set_net_attr: None,
};

unsafe extern "C" fn properties_v6(device: c_int, out: *mut PropertiesV6) -> Status {
    // SAFETY: see the rule of `net`.
    status_of(|| unsafe { put(out, net::properties(device)?) })
}

unsafe extern "C" fn connect_v6(device: c_int, handle: Opaque, out: *mut Opaque) -> Status {
    /// Version 6 has no context for each communicator.
    static DIALS: LazyLock<Dials> = LazyLock::new(Dials::default);
    // SAFETY: see the rule of `net`.
    status_of(|| unsafe { net::connect(&DIALS, device, handle, out) })
}

unsafe extern "C" fn register_v6(
    comm: Opaque,
    data: Opaque,
    len: c_int,
    kind: c_int,
    out: *mut Opaque,
) -> Status {
    // SAFETY: see the rule of `net`.
    unsafe { net::register(comm, data, len as usize, kind, out) }
}

unsafe extern "C" fn send_v6(
    comm: Opaque,
    data: Opaque,
    len: c_int,
    _tag: c_int,
    _registration: Opaque,
    out: *mut Opaque,
) -> Status {
    // SAFETY: see the rule of `net`.
    status_of(|| unsafe { net::send(comm, data, len as usize, out) })
}

unsafe extern "C" fn receive_v6(
    comm: Opaque,
    count: c_int,
    data: *mut Opaque,
    lens: *mut c_int,
    _tags: Opaque,
    _registrations: Opaque,
    out: *mut Opaque,
) -> Status {
    // SAFETY: see the rule of `net`.
    status_of(|| unsafe {
        let len = *lens.as_ref().ok_or_else(null_argument)?;
        net::receive(comm, count, data, len.max(0) as usize, out)
    })
}

unsafe extern "C" fn init_v12(
    context: *mut Opaque,
    _comm_id: u64,
    _config: Opaque,
    logger: Option<Logger>,
    _profiler: Opaque,
) -> Status {
    match net::init(logger) {
        // SAFETY: see the rule of `net`.
        Status::Success => status_of(|| unsafe { give(context, Some(Dials::default())) }),
        failure => failure,
    }
}

unsafe extern "C" fn properties_v12(device: c_int, out: *mut PropertiesV12) -> Status {
    status_of(|| {
        let common = net::properties(device)?;
        let properties = PropertiesV12 {
            name: common.name,
            pci_path: common.pci_path,
            guid: common.guid,
            ptr_support: common.ptr_support,
            reg_is_global: 0,
            force_flush: 0,
            speed: common.speed,
            port: common.port,
            latency: common.latency,
            max_comms: common.max_comms,
            max_recvs: common.max_recvs,
            // The host drives it, with no code on the GPU.
            net_device_type: 0,
            net_device_version: 0,
            physical_device_count: 1,
            physical_devices: [device, 0, 0, 0, 0, 0, 0, 0],
            max_p2p_bytes: MAX_MESSAGE_LEN,
            max_coll_bytes: MAX_MESSAGE_LEN,
            max_multi_request_size: 1,
            // NCCL_NET_ID_UNDEF
            rail_id: -1,
            plane_id: -1,
        };
        // SAFETY: see the rule of `net`.
        unsafe { put(out, properties) }
    })
}

unsafe extern "C" fn listen_v12(
    _context: Opaque,
    device: c_int,
    handle: Opaque,
    out: *mut Opaque,
) -> Status {
    // SAFETY: see the rule of `net`.
    unsafe { net::listen(device, handle, out) }
}

unsafe extern "C" fn connect_v12(
    context: Opaque,
    device: c_int,
    handle: Opaque,
    out: *mut Opaque,
    _offload: Opaque,
) -> Status {
    // SAFETY: see the rule of `net`.
    status_of(|| unsafe {
        net::connect(
            context.cast::<Dials>().as_ref().ok_or_else(null_argument)?,
            device,
            handle,
            out,
        )
    })
}

unsafe extern "C" fn accept_v12(listening: Opaque, out: *mut Opaque, _offload: Opaque) -> Status {
    // SAFETY: see the rule of `net`.
    unsafe { net::accept(listening, out) }
}

unsafe extern "C" fn send_v12(
    comm: Opaque,
    data: Opaque,
    len: usize,
    _tag: c_int,
    _registration: Opaque,
    _profile: Opaque,
    out: *mut Opaque,
) -> Status {
    // SAFETY: see the rule of `net`.
    status_of(|| unsafe { net::send(comm, data, len, out) })
}

unsafe extern "C" fn receive_v12(
    comm: Opaque,
    count: c_int,
    data: *mut Opaque,
    lens: *mut usize,
    _tags: Opaque,
    _registrations: Opaque,
    _profiles: Opaque,
    out: *mut Opaque,
) -> Status {
    // SAFETY: see the rule of `net`.
    status_of(|| unsafe {
        net::receive(comm, count, data, *lens.as_ref().ok_or_else(null_argument)?, out)
    })
}
