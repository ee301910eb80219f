//! The layouts of NCCL's plugin interfaces, which its `src/include/plugin` defines.

use std::ffi::{c_char, c_int, c_ulong, c_void};

/// `ncclResult_t`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(super) enum Status {
    Success = 0,
    SystemError = 2,
    InvalidArgument = 4,
    InvalidUsage = 5,
    RemoteError = 6,
}

/// `NCCL_PTR_HOST`
pub(super) const HOST_MEMORY: c_int = 1;

/// Anything that the other side only passes back.
pub(super) type Opaque = *mut c_void;
/// `ncclDebugLogger_t`: level, subsystems, file, line, format and its arguments.
pub(super) type Logger =
    unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);
/// A call that NCCL does not make, given the properties that we state.
type Absent = Option<unsafe extern "C" fn()>;

/// A string that lasts as long as the library.
#[repr(transparent)]
pub(super) struct Name(pub(super) *const c_char);

// SAFETY: it points at a constant.
unsafe impl Sync for Name {}

/// `ncclEnv_v1_t`
#[repr(C)]
pub(super) struct EnvV1 {
    pub(super) name: Name,
    pub(super) init: extern "C" fn(u8, u8, u8, *const c_char) -> Status,
    pub(super) finalize: extern "C" fn() -> Status,
    pub(super) get_env: unsafe extern "C" fn(*const c_char) -> *const c_char,
}

/// `ncclNetProperties_v6_t`
#[repr(C)]
pub(super) struct PropertiesV6 {
    pub(super) name: *const c_char,
    pub(super) pci_path: *const c_char,
    pub(super) guid: u64,
    pub(super) ptr_support: c_int,
    pub(super) speed: c_int,
    pub(super) port: c_int,
    pub(super) latency: f32,
    pub(super) max_comms: c_int,
    pub(super) max_recvs: c_int,
}

/// `ncclNetProperties_v12_t`
#[repr(C)]
pub(super) struct PropertiesV12 {
    pub(super) name: *const c_char,
    pub(super) pci_path: *const c_char,
    pub(super) guid: u64,
    pub(super) ptr_support: c_int,
    pub(super) reg_is_global: c_int,
    pub(super) force_flush: c_int,
    pub(super) speed: c_int,
    pub(super) port: c_int,
    pub(super) latency: f32,
    pub(super) max_comms: c_int,
    pub(super) max_recvs: c_int,
    pub(super) net_device_type: c_int,
    pub(super) net_device_version: c_int,
    pub(super) physical_device_count: c_int,
    pub(super) physical_devices: [c_int; 8],
    pub(super) max_p2p_bytes: usize,
    pub(super) max_coll_bytes: usize,
    pub(super) max_multi_request_size: c_int,
    pub(super) rail_id: i16,
    pub(super) plane_id: i16,
}

/// `ncclNet_v6_t`
#[repr(C)]
#[rustfmt::skip]
pub(super) struct NetV6 {
    pub(super) name: Name,
    pub(super) init: extern "C" fn(Option<Logger>) -> Status,
    pub(super) devices: unsafe extern "C" fn(*mut c_int) -> Status,
    pub(super) get_properties: unsafe extern "C" fn(c_int, *mut PropertiesV6) -> Status,
    pub(super) listen: unsafe extern "C" fn(c_int, Opaque, *mut Opaque) -> Status,
    pub(super) connect: unsafe extern "C" fn(c_int, Opaque, *mut Opaque) -> Status,
    pub(super) accept: unsafe extern "C" fn(Opaque, *mut Opaque) -> Status,
    pub(super) reg_mr: unsafe extern "C" fn(Opaque, Opaque, c_int, c_int, *mut Opaque) -> Status,
    pub(super) reg_mr_dma_buf: Absent,
    pub(super) dereg_mr: unsafe extern "C" fn(Opaque, Opaque) -> Status,
    pub(super) isend: unsafe extern "C" fn(Opaque, Opaque, c_int, c_int, Opaque, *mut Opaque) -> Status,
    pub(super) irecv: unsafe extern "C" fn(Opaque, c_int, *mut Opaque, *mut c_int, Opaque, Opaque, *mut Opaque) -> Status,
    pub(super) iflush: unsafe extern "C" fn(Opaque, c_int, Opaque, Opaque, Opaque, *mut Opaque) -> Status,
    pub(super) test: unsafe extern "C" fn(Opaque, *mut c_int, *mut c_int) -> Status,
    pub(super) close_send: unsafe extern "C" fn(Opaque) -> Status,
    pub(super) close_recv: unsafe extern "C" fn(Opaque) -> Status,
    pub(super) close_listen: unsafe extern "C" fn(Opaque) -> Status,
}

/// `ncclNet_v12_t`
#[repr(C)]
#[rustfmt::skip]
pub(super) struct NetV12 {
    pub(super) name: Name,
    pub(super) init: unsafe extern "C" fn(*mut Opaque, u64, Opaque, Option<Logger>, Opaque) -> Status,
    pub(super) devices: unsafe extern "C" fn(*mut c_int) -> Status,
    pub(super) get_properties: unsafe extern "C" fn(c_int, *mut PropertiesV12) -> Status,
    pub(super) listen: unsafe extern "C" fn(Opaque, c_int, Opaque, *mut Opaque) -> Status,
    pub(super) connect: unsafe extern "C" fn(Opaque, c_int, Opaque, *mut Opaque, Opaque) -> Status,
    pub(super) accept: unsafe extern "C" fn(Opaque, *mut Opaque, Opaque) -> Status,
    pub(super) reg_mr: unsafe extern "C" fn(Opaque, Opaque, usize, c_int, *mut Opaque) -> Status,
    pub(super) reg_mr_dma_buf: Absent,
    pub(super) dereg_mr: unsafe extern "C" fn(Opaque, Opaque) -> Status,
    pub(super) isend: unsafe extern "C" fn(Opaque, Opaque, usize, c_int, Opaque, Opaque, *mut Opaque) -> Status,
    pub(super) irecv: unsafe extern "C" fn(Opaque, c_int, *mut Opaque, *mut usize, Opaque, Opaque, Opaque, *mut Opaque) -> Status,
    pub(super) iflush: unsafe extern "C" fn(Opaque, c_int, Opaque, Opaque, Opaque, *mut Opaque) -> Status,
    pub(super) test: unsafe extern "C" fn(Opaque, *mut c_int, *mut c_int) -> Status,
    pub(super) close_send: unsafe extern "C" fn(Opaque) -> Status,
    pub(super) close_recv: unsafe extern "C" fn(Opaque) -> Status,
    pub(super) close_listen: unsafe extern "C" fn(Opaque) -> Status,
    pub(super) get_device_mr: Absent,
    pub(super) irecv_consumed: Absent,
    pub(super) make_vdevice: Absent,
    pub(super) finalize: unsafe extern "C" fn(Opaque) -> Status,
    pub(super) set_net_attr: Absent,
}
