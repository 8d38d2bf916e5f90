//! Reads a reply: as one object, as the items of a list, or as the events of a watch.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::Stream;
use http::{HeaderMap, Response, StatusCode, header::RETRY_AFTER};
use http_body_util::BodyExt;
use prometheus::IntCounter;
use shoal_kinds::{
    Version,
    wire::{DecodeError, Encoding, ListDecoder, Payload, WatchDecoder, WatchEvent},
};
use shoal_telemetry::root_cause;

use crate::{ApiError, Status, pool::ReplyBody};

/// A reply whose body has yet to be read.
pub struct Reply {
    pub(crate) code: StatusCode,
    pub(crate) headers: HeaderMap,
    body: ReplyBody,
    timeout: Duration,
}

pub(crate) fn timed_out(after: Duration) -> ApiError {
    ApiError::NoReply(format!("timed out after {after:?}"))
}

fn is_refusal(code: StatusCode) -> bool {
    !code.is_success() && code != StatusCode::NOT_MODIFIED
}

impl Reply {
    pub(crate) fn new(response: Response<ReplyBody>, timeout: Duration) -> Self {
        let (head, body) = response.into_parts();
        Self { code: head.status, headers: head.headers, body, timeout }
    }

    pub(crate) async fn successful(self) -> Result<Self, ApiError> {
        if !is_refusal(self.code) {
            return Ok(self);
        }
        let code = self.code;
        let status = self.whole().await.ok().as_ref().and_then(Self::refusal);
        Err(ApiError::Refused(status.unwrap_or(Status { code: code.as_u16(), ..Status::default() })))
    }

    /// Why the server has turned a request down, if it has.
    pub fn refusal(reply: &Response<Bytes>) -> Option<Status> {
        is_refusal(reply.status()).then(|| {
            let retry_after = reply.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
            // Proxies, and the server's own rate limiter, answer in plain text.
            let status = Self::payload(reply).and_then(|payload| Status::decode(&payload)).unwrap_or_default();
            Status { code: reply.status().as_u16(), retry_after: retry_after.map(Duration::from_secs), ..status }
        })
    }

    /// The one object in a whole reply.
    pub fn payload(reply: &Response<Bytes>) -> Result<Payload, DecodeError> {
        Payload::unwrap_envelope(Encoding::of(reply.headers()), reply.body().clone())
    }

    /// Reads it to its end.
    pub async fn whole(mut self) -> Result<Response<Bytes>, ApiError> {
        let mut body = BytesMut::new();
        while let Some(chunk) = self.chunk_in_time().await? {
            body.extend_from_slice(&chunk);
        }
        let mut reply = Response::new(body.freeze());
        (*reply.status_mut(), *reply.headers_mut()) = (self.code, self.headers);
        Ok(reply)
    }

    /// The one object in it.
    pub async fn object(self) -> Result<Payload, ApiError> {
        Ok(Self::payload(&self.whole().await?)?)
    }

    /// Hands each item of a list to `each` as it arrives, and returns the list's version.
    pub async fn items(mut self, mut each: impl FnMut(Payload)) -> Result<Version, ApiError> {
        let mut decoder = ListDecoder::new(Encoding::of(&self.headers));
        while let Some(chunk) = self.chunk_in_time().await? {
            decoder.push(&chunk);
            while let Some(item) = decoder.next_item()? {
                each(item);
            }
            // A long list must not keep the thread from Lease reads and reconciles.
            tokio::task::coop::consume_budget().await;
        }
        Ok(decoder.finish()?)
    }

    /// The events of a watch, for as long as the server sends them. `received` counts their bytes.
    pub fn events(self, received: IntCounter) -> impl Stream<Item = Result<WatchEvent, ApiError>> {
        let decoder = WatchDecoder::new(Encoding::of(&self.headers));
        futures::stream::try_unfold((self.body, decoder, received), |(mut body, mut decoder, received)| async move {
            loop {
                if let Some(event) = decoder.next_event()? {
                    return Ok(Some((event, (body, decoder, received))));
                }
                let Some(chunk) = chunk(&mut body).await? else { return Ok(None) };
                received.inc_by(chunk.len() as u64);
                decoder.push(&chunk);
            }
        })
    }

    async fn chunk_in_time(&mut self) -> Result<Option<Bytes>, ApiError> {
        tokio::time::timeout(self.timeout, chunk(&mut self.body)).await.map_err(|_| timed_out(self.timeout))?
    }
}

async fn chunk(body: &mut ReplyBody) -> Result<Option<Bytes>, ApiError> {
    let frame = body.frame().await.transpose().map_err(|error| ApiError::NoReply(root_cause(&*error).to_string()))?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}
