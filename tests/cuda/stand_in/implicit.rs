//! The order that the driver keeps by itself between the legacy stream and the *blocking* streams:
//! those made without `CU_STREAM_NON_BLOCKING`, and each thread's default stream.
//!
//! Work on the legacy stream comes after all earlier work of the blocking streams, and before all
//! their later work. Two blocking streams are not ordered otherwise.

use crate::driver::*;
use crate::streams::{Kind, Stream};
use crate::work::Work;

impl Driver {
    /// The streams that the stream `key` is ordered with.
    fn partners(&self, key: usize) -> impl Iterator<Item = (usize, &Stream)> {
        let own = &self.streams[&key];
        self.streams.iter().map(|(&key, other)| (key, other)).filter(move |(_, other)| {
            let kinds = (own.kind, other.kind);
            other.gpu == own.gpu
                && matches!(kinds, (Kind::Legacy, Kind::Blocking) | (Kind::Blocking, Kind::Legacy))
        })
    }

    /// The captures that make the stream `key` unusable, which only the legacy stream can have.
    pub fn captures_in_the_way(&self, key: usize) -> Vec<usize> {
        self.partners(key).filter_map(|(_, other)| other.capture).collect()
    }

    /// Queues the waits that come before any new work or event on the stream `key`.
    pub fn order_implicitly(&mut self, key: usize) -> Outcome {
        let captures = self.captures_in_the_way(key);
        for &capture in &captures {
            self.invalidate(capture, CAPTURE_IMPLICIT);
        }
        require(captures.is_empty(), CAPTURE_IMPLICIT)?;
        let waits: Vec<_> = (self.partners(key).filter(|(_, other)| !other.queue.is_empty()))
            .map(|(stream, other)| Work::Wait { stream, count: other.end() })
            .collect();
        let partners: Vec<_> = self.partners(key).map(|(partner, _)| partner).collect();
        let stream = self.streams.get_mut(&key).unwrap();
        if stream.capture.is_none() {
            stream.queue.extend(waits);
            partners.into_iter().for_each(|partner| self.races.wait_for_stream(key, partner));
        }
        Ok(())
    }
}
