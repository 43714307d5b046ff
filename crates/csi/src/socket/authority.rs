//! Lets the kubelet's plugin watcher through to tonic.
//!
//! The watcher sends the socket's path, percent-encoded, as each request's `:authority`. The `h2` crate resets such a
//! stream before any of our code sees it and has no setting for that, so the value is replaced on the wire.
//!
//! This module can go once `h2` accepts a percent-encoded `:authority`, or once every supported kubelet's watcher sends
//! `localhost` there, as its CSI client does.

use std::{io, ops::Range};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream, copy},
    net::UnixStream,
};

// From RFC 9113 and, for header compression, RFC 7541.
const PREFACE_BYTES: u64 = 24;
const MAX_FRAME_BYTES: usize = 16_384;
const HEADERS: u8 = 1;
const PADDED_OR_PRIORITY: u8 = 0x08 | 0x20;
const AUTHORITY_INDEX: usize = 1;

/// The string `x`. Both sides keep a table of recent headers, limited in bytes. With a value no longer than the
/// client's, the server forgets no entry that the client still refers to.
const REPLACEMENT: [u8; 2] = [1, b'x'];

/// The connection as the server should see it. It ends when either side closes.
pub fn mend(mut client: UnixStream) -> DuplexStream {
    let (for_server, server) = tokio::io::duplex(MAX_FRAME_BYTES);
    tokio::spawn(async move {
        let (from_client, mut to_client) = client.split();
        let (mut from_server, to_server) = tokio::io::split(server);
        tokio::select! {
            _ = relay_frames(BufReader::new(from_client), to_server) => {}
            _ = copy(&mut from_server, &mut to_client) => {}
        }
    });
    for_server
}

/// Whatever it does not understand goes on unchanged, for the server to judge.
async fn relay_frames(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    copy(&mut (&mut from).take(PREFACE_BYTES), &mut to).await?;
    loop {
        let mut head = [0; 9];
        from.read_exact(&mut head).await?;
        let [high, middle, low, kind, flags, ..] = head;
        let length = usize::from(high) << 16 | usize::from(middle) << 8 | usize::from(low);
        if kind != HEADERS || flags & PADDED_OR_PRIORITY != 0 || length > MAX_FRAME_BYTES {
            to.write_all(&head).await?;
            copy(&mut (&mut from).take(length as u64), &mut to).await?;
            continue;
        }
        let mut block = vec![0; length];
        from.read_exact(&mut block).await?;
        if let Some(value) = authority(&block).filter(|value| value.len() >= REPLACEMENT.len()) {
            block.splice(value, REPLACEMENT);
            head[..3].copy_from_slice(&(block.len() as u32).to_be_bytes()[1..]);
        }
        to.write_all(&[&head[..], &block].concat()).await?;
    }
}

/// Where a header block spells out its authority. A later request only refers to the first one's.
fn authority(block: &[u8]) -> Option<Range<usize>> {
    let mut fields = Cursor { block, at: 0 };
    loop {
        let (index_bits, has_value) = match block.get(fields.at)? {
            0x80.. => (7, false),
            0x40.. => (6, true),
            0x20.. => (5, false),
            _ => (4, true),
        };
        let name = fields.integer(index_bits)?;
        if has_value {
            if name == 0 {
                fields.string()?;
            }
            let value = fields.string()?;
            if name == AUTHORITY_INDEX {
                return Some(value);
            }
        }
    }
}

struct Cursor<'a> {
    block: &'a [u8],
    at: usize,
}

impl Cursor<'_> {
    fn byte(&mut self) -> Option<usize> {
        self.at += 1;
        self.block.get(self.at - 1).copied().map(usize::from)
    }

    /// Reads an integer that starts in the low `bits` of a byte. If those are all set, seven more follow in each
    /// further byte.
    fn integer(&mut self, bits: u32) -> Option<usize> {
        let all_set = (1 << bits) - 1;
        let mut number = self.byte()? & all_set;
        if number < all_set {
            return Some(number);
        }
        for shift in [0, 7, 14] {
            let byte = self.byte()?;
            number += (byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }

    /// The range includes its length.
    fn string(&mut self) -> Option<Range<usize>> {
        let start = self.at;
        let length = self.integer(7)?;
        self.at += length;
        (self.at <= self.block.len()).then_some(start..self.at)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tonic::service::Routes;

    use super::*;
    use crate::socket::Socket;

    const SETTINGS: u8 = 4;
    const RST_STREAM: u8 = 3;
    const GOAWAY: u8 = 7;
    const END_STREAM_AND_HEADERS: u8 = 0x05;
    /// `:method: POST`, `:scheme: http` and `:path: /`.
    const START: [u8; 3] = [0x83, 0x86, 0x84];

    fn frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
        [&[0, 0, payload.len().try_into().unwrap(), kind, flags, 0, 0, 0, stream], payload].concat()
    }

    /// The kind of the first frame that answers or refuses a request.
    async fn answer(connection: &mut UnixStream) -> u8 {
        loop {
            let mut head = [0; 9];
            connection.read_exact(&mut head).await.unwrap();
            connection.read_exact(&mut vec![0; head[2].into()]).await.unwrap();
            if [HEADERS, RST_STREAM, GOAWAY].contains(&head[3]) {
                return head[3];
            }
        }
    }

    #[tokio::test]
    async fn requests_that_name_the_sockets_path_as_their_authority_are_answered() {
        let dir = tempfile::tempdir().unwrap();
        let socket = Socket::bind(dir.path().join("socket")).unwrap();
        let mut connection = UnixStream::connect(socket.path()).await.unwrap();
        tokio::spawn(socket.serve(Routes::default()));

        let path = b"%2Fvar%2Flib%2Fkubelet%2Fplugins_registry%2Fdisk.csi.azure.com-reg.sock";
        let spelled_out = [&START[..], &[0x41, path.len() as u8], path].concat();
        let by_reference = [&START[..], &[0x80 | 62]].concat();
        connection.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await.unwrap();
        connection.write_all(&frame(SETTINGS, 0, 0, &[])).await.unwrap();
        for (stream, block) in [(1, spelled_out), (3, by_reference)] {
            connection.write_all(&frame(HEADERS, END_STREAM_AND_HEADERS, stream, &block)).await.unwrap();
            let kind = tokio::time::timeout(Duration::from_secs(30), answer(&mut connection)).await;
            assert_eq!(kind, Ok(HEADERS), "stream {stream}");
        }
    }

    #[test]
    fn the_authority_is_found_behind_every_kind_of_field_and_never_in_a_block_that_breaks_off() {
        let (table_size, named_field, path) = ([0x3f, 0xe1, 0x1f], [0x00, 1, b'a', 1, 0x41], [0x44, 1, b'/']);
        let before = [&table_size[..], &START, &named_field, &path, &[0x11]].concat();
        let block = [&before[..], &[0xff, 73], &[0; 200]].concat();
        assert_eq!(authority(&block), Some(before.len()..block.len()));
        assert!((0..block.len()).all(|length| authority(&block[..length]).is_none()));
        assert_eq!(authority(&[0xff; 64]), None);
    }
}
