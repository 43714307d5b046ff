//! Passes a reply through [`sanitize`], in whole lines.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use hyper::body::{Body, Bytes, Frame};
use tower::BoxError;

use super::sanitize;

/// A reply's body, which is one line of JSON, or for a watch one line for each event.
pub(super) struct Lines<B> {
    /// The body as it arrives, or `None` once it has ended.
    body: Option<B>,
    unfinished: Vec<u8>,
}

impl<B> Lines<B> {
    pub(super) fn of(body: B) -> Self {
        Self { body: Some(body), unfinished: Vec::new() }
    }
}

impl<B: Body<Data = Bytes, Error = BoxError> + Unpin> Body for Lines<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { body, unfinished } = &mut *self;
        let lines = loop {
            let Some(open) = body else { return Poll::Ready(None) };
            let Some(frame) = ready!(Pin::new(open).poll_frame(task)).transpose()? else {
                *body = None;
                break std::mem::take(unfinished);
            };
            let Ok(data) = frame.into_data() else { continue };
            let whole = data.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
            let (finished, rest) = data.split_at(whole);
            if finished.is_empty() {
                unfinished.extend_from_slice(rest);
            } else {
                unfinished.extend_from_slice(finished);
                break std::mem::replace(unfinished, rest.to_vec());
            }
        };
        Poll::Ready(Some(Ok(Frame::data(sanitize::reply(&lines).into()))))
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::{BodyExt, StreamBody};

    use super::*;

    #[tokio::test]
    async fn a_reply_reads_the_same_wherever_it_is_cut() {
        let sent = "{\"a\":1}\n{\"time\":\"9999-12-31T23:59:59Z\"}\n{\"b\":";
        for size in 1..=sent.len() {
            let frames = sent.as_bytes().chunks(size).map(|chunk| Ok(Frame::data(Bytes::from(chunk))));
            let read = Lines::of(StreamBody::new(futures::stream::iter(frames))).collect().await.unwrap().to_bytes();
            assert_eq!(read, "{\"a\":1}\n{\"time\":\"9999-01-01T00:00:00Z\"}\n{\"b\":", "in frames of {size}");
        }
    }
}
