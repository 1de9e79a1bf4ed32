//! Writes scattered pages into a peer's region "kv", reads them back and compares them.
//!
//!     cargo run -- HOST:PORT
//!
//! examples/receiver.py is such a peer.

use std::ffi::{c_void, CStr, CString};
use std::os::raw::{c_char, c_int};
use std::{env, mem, ptr};

const PAGES: usize = 64;
const PAGE_BYTES: usize = 4096;
const BYTES: usize = PAGES * PAGE_BYTES;
const READ: c_int = 8;
const WRITE: c_int = 16;

type Handle = *mut c_void;

#[repr(C)]
struct RegionInfo {
    size: usize,
    key: u64,
    address: u64,
    length: u64,
    access: u32,
    memory: c_int,
    name: [c_char; 256],
}

#[repr(C)]
struct List {
    size: usize,
    local: u64,
    remote: u64,
    count: usize,
    local_offsets: *const u64,
    remote_offsets: *const u64,
    lengths: *const u64,
    length: u64,
}

/// A struct starts with its size, so the members that are not needed can be left off its end.
#[repr(C)]
struct Options {
    size: usize,
    flags: u32,
    timeout: f64,
    wait: f64,
    request: u64,
    notification: *const u8,
    notification_length: usize,
}

#[rustfmt::skip]
extern "C" {
    fn pyxfer_last_error() -> *const c_char;
    fn pyxfer_engine_open(settings: *const *const c_char, engine: *mut Handle) -> c_int;
    fn pyxfer_engine_free(engine: Handle);
    fn pyxfer_register(engine: Handle, address: *mut u8, length: u64, name: *const c_char,
                       access: u32, region: *mut u64) -> c_int;
    fn pyxfer_connect(engine: Handle, address: *const c_char, name: *const c_char,
                      peer: *mut Handle) -> c_int;
    fn pyxfer_peer_find_region(peer: Handle, name: *const c_char, info: *mut RegionInfo) -> c_int;
    fn pyxfer_peer_free(peer: Handle);
    fn pyxfer_notify(peer: Handle, options: *const Options, transfer: *mut Handle) -> c_int;
    fn pyxfer_submit_list(peer: Handle, direction: c_int, list: *const List,
                          options: *const Options, transfer: *mut Handle) -> c_int;
    fn pyxfer_wait(transfer: Handle, timeout: f64) -> c_int;
    fn pyxfer_transfer_free(transfer: Handle);
}

/// Owns a handle. They may be freed in any order.
struct Owned(Handle, unsafe extern "C" fn(Handle));

impl Drop for Owned {
    fn drop(&mut self) {
        unsafe { self.1(self.0) }
    }
}

fn check(status: c_int) -> Result<(), String> {
    match status {
        0 => Ok(()),
        _ => Err(unsafe { CStr::from_ptr(pyxfer_last_error()) }.to_string_lossy().into_owned()),
    }
}

fn own(
    make: impl FnOnce(*mut Handle) -> c_int,
    free: unsafe extern "C" fn(Handle),
) -> Result<Owned, String> {
    let mut handle = ptr::null_mut();
    check(make(&mut handle))?;
    Ok(Owned(handle, free))
}

fn run(submit: impl FnOnce(*mut Handle) -> c_int) -> Result<(), String> {
    let transfer = own(submit, pyxfer_transfer_free)?;
    check(unsafe { pyxfer_wait(transfer.0, -1.0) }) // it has its own deadline
}

/// The engine is closed on return, so nothing touches `memory` after that.
unsafe fn exchange(address: &CStr, memory: &mut [u8]) -> Result<(), String> {
    let settings = [b"name\0".as_ptr().cast(), b"rust-example\0".as_ptr().cast(), ptr::null()];
    let engine = own(|out| pyxfer_engine_open(settings.as_ptr(), out), pyxfer_engine_free)?;
    let (mut local, length) = (0, memory.len() as u64);
    check(pyxfer_register(engine.0, memory.as_mut_ptr(), length, ptr::null(), 0, &mut local))?;
    let connect = |out| pyxfer_connect(engine.0, address.as_ptr(), ptr::null(), out);
    let peer = own(connect, pyxfer_peer_free)?;

    // A round trip connects, and brings the peer's table of regions.
    run(|out| pyxfer_notify(peer.0, ptr::null(), out))?;
    let mut remote = RegionInfo { size: mem::size_of::<RegionInfo>(), ..mem::zeroed() };
    check(pyxfer_peer_find_region(peer.0, b"kv\0".as_ptr().cast(), &mut remote))?;

    let offset = |page: usize| (page * PAGE_BYTES) as u64;
    let ours: Vec<u64> = (0..2 * PAGES).map(offset).collect();
    let theirs: Vec<u64> = (0..PAGES).map(|page| offset(page * 37 % (2 * PAGES))).collect();
    let mut list = List {
        size: mem::size_of::<List>(),
        local,
        remote: remote.key,
        count: PAGES,
        local_offsets: ours.as_ptr(),
        remote_offsets: theirs.as_ptr(),
        lengths: ptr::null(),
        length: PAGE_BYTES as u64,
    };
    run(|out| pyxfer_submit_list(peer.0, WRITE, &list, ptr::null(), out))?;

    list.local_offsets = ours[PAGES..].as_ptr();
    let options = Options {
        size: mem::size_of::<Options>(),
        notification: b"done".as_ptr(),
        notification_length: 4,
        ..mem::zeroed()
    };
    run(|out| pyxfer_submit_list(peer.0, READ, &list, &options, out))
}

fn main() -> Result<(), String> {
    let address = env::args().nth(1).ok_or("usage: pyxfer-pages HOST:PORT")?;
    let address = CString::new(address).map_err(|error| error.to_string())?;
    let mut memory: Vec<u8> = (0..BYTES).map(|i| (i % 251) as u8).collect();
    memory.resize(2 * BYTES, 0); // what is sent, then what is read back
    unsafe { exchange(&address, &mut memory)? };
    if memory[..BYTES] != memory[BYTES..] {
        return Err("the pages differ".into());
    }
    println!("{PAGES} pages verified");
    Ok(())
}
