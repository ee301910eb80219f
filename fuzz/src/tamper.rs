//! What a peer that holds the key, and is broken, can do to the bytes of a link.

use arbitrary::Arbitrary;

use crate::mesh::Mesh;
use crate::pick;

/// A change to what one socket has yet to read.
#[derive(Arbitrary, Debug)]
pub struct Tampering {
    socket: u8,
    change: Change,
}

#[derive(Arbitrary, Debug)]
enum Change {
    Set(u8, u8),
    Overwrite(u8, Vec<u8>),
    Append(Vec<u8>),
    Truncate(u8),
    /// Appends what waits for another socket, or for this one.
    Copy(u8),
    /// Appends a control frame, whose payload starts with its component and its variant.
    Control(u8, u8, Vec<u8>),
    Frame(Header, Vec<u8>),
}

/// The fields of a frame's header, small enough to be likely to mean something.
#[derive(Arbitrary, Debug, Default)]
struct Header {
    kind: u8,
    call: u8,
    group: bool,
    number: u8,
    root: u8,
    size: u8,
}

impl Tampering {
    pub(crate) fn apply(&self, mesh: &mut Mesh) {
        let (mut open, mut busy) = (Vec::new(), Vec::new());
        for (id, socket) in mesh.sockets.iter().enumerate().filter(|(_, socket)| socket.open) {
            open.push(id);
            busy.extend((!socket.inbox.is_empty()).then_some(id));
        }
        let edits = matches!(self.change, Change::Set(..) | Change::Overwrite(..));
        let Some(&id) = pick(if edits { &busy } else { &open }, self.socket) else { return };
        let inbox = &mut mesh.sockets[id].inbox;
        let mut overwrite = |at: u8, bytes: &[u8]| {
            let at = usize::from(at) % inbox.len();
            inbox[at..].iter_mut().zip(bytes).for_each(|(old, new)| *old = *new);
        };
        match &self.change {
            Change::Set(at, byte) => overwrite(*at, &[*byte]),
            Change::Overwrite(at, bytes) => overwrite(*at, bytes),
            Change::Append(bytes) => inbox.extend(bytes),
            Change::Truncate(len) => inbox.truncate((*len).into()),
            Change::Copy(other) => {
                let other = pick(&busy, *other).map_or(&[][..], |&id| &mesh.sockets[id].inbox);
                let copy = other[..other.len().min(4096)].to_vec();
                mesh.sockets[id].inbox.extend(copy);
            }
            Change::Control(component, variant, fields) => {
                // Zeros stand for the fields that the fuzzer has not found yet.
                let payload = [&[component % 9, variant % 11], &fields[..], &[0; 40]].concat();
                inbox.extend(Header::default().frame(&payload));
            }
            Change::Frame(header, payload) => inbox.extend(header.frame(payload)),
        }
    }
}

impl Header {
    fn frame(&self, payload: &[u8]) -> Vec<u8> {
        let fields: [&[u8]; 7] = [
            &[self.kind % 10 + 1, self.call % 6],
            &(payload.len() as u32).to_le_bytes(),
            &u64::from(self.group).to_le_bytes(),
            &u64::from(self.number).to_le_bytes(),
            &u32::from(self.root).to_le_bytes(),
            &u64::from(self.size).to_le_bytes(),
            payload,
        ];
        fields.concat()
    }
}
