//! Stands in for encryption in a build without it, so that asking for it fails.

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;

use rankwire_proto::handshake::Credentials;
use rankwire_proto::{Cause, Error, Result};

use crate::sys::io::Arrival;

#[derive(Debug)]
pub(crate) enum Keys {}

impl Keys {
    pub(crate) fn new(credentials: &Credentials) -> Result<Option<Self>> {
        if !credentials.is_encrypted() {
            return Ok(None);
        }
        Err(Error::new(Cause::BadSetting, "encryption was asked for, and this build has none")
            .with_advice("build rankwire with the cargo feature `tls`"))
    }

    pub(crate) fn connect(&self) -> io::Result<Box<Session>> {
        match *self {}
    }

    pub(crate) fn accept(&self) -> io::Result<Box<Session>> {
        match *self {}
    }
}

#[derive(Debug)]
pub(crate) enum Session {}

impl Session {
    pub(crate) fn shake_hands(&mut self, _: BorrowedFd, _: &[u8]) -> io::Result<bool> {
        match *self {}
    }

    pub(crate) fn has_unread(&self) -> bool {
        match *self {}
    }

    pub(crate) fn has_unsent(&self) -> bool {
        match *self {}
    }

    pub(crate) fn receive(
        &mut self,
        _: BorrowedFd,
        _: bool,
        _: usize,
        _: impl FnMut(&[u8]),
    ) -> io::Result<Arrival> {
        match *self {}
    }

    pub(crate) fn send(&mut self, _: BorrowedFd, _: &[IoSlice]) -> io::Result<usize> {
        match *self {}
    }
}
