//! A request with options: the pool's general path.

use std::backtrace::Backtrace;
use std::fmt;
use std::sync::Arc;

use super::block::{Extra, Pooled};
use super::handle::Shared;
use super::index::NodeId;
use super::state::Need;
use super::{Growable, GrowableBlock, PoolBlock, PoolTensor};
use crate::align::Alignment;
use crate::block::BlockOf;
use crate::device::{Stream, Streams};
use crate::error::{Result, error};
use crate::shape::Shape;
use crate::tensor::{Dyn, Element, TensorOf, check_nested};

/// Options for the blocks of a [`Pool`](super::Pool). One request can serve many blocks.
///
/// ```
/// use device_arena::{Alignment, CpuDevice, Pool};
///
/// let pool = Pool::new(CpuDevice::new()?)?;
/// let logits = pool.request().label("logits").alignment(Alignment::new(4096)?);
/// assert_eq!(logits.zeros::<f32>(&[8, 50_257])?.offset() % 4096, 0);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct Request<'a> {
    shared: &'a Arc<Shared>,
    alignment: Alignment,
    stream: Option<&'a Stream>,
    label: Option<&'a str>,
}

impl<'a> Request<'a> {
    #[inline]
    pub(super) fn new(shared: &'a Arc<Shared>) -> Self {
        Self { shared, alignment: shared.alignment, stream: None, label: None }
    }

    /// Raises the alignment, which starts as the device's.
    pub fn alignment(mut self, alignment: Alignment) -> Self {
        self.alignment = self.alignment.max(alignment);
        self
    }

    /// The stream that the block belongs to, in place of the device's own.
    ///
    /// Once freed, its memory serves this stream at once, and others when the device has passed
    /// the free.
    pub fn stream(mut self, stream: &'a Stream) -> Self {
        self.stream = Some(stream);
        self
    }

    /// Names the block in reports and recordings.
    pub fn label(mut self, label: &'a str) -> Self {
        self.label = Some(label);
        self
    }

    /// A block of `len` bytes whose contents are left-overs.
    ///
    /// # Errors
    /// As [`Pool::alloc`](super::Pool::alloc), and `InvalidInput` for a stream of another device.
    pub fn alloc(self, len: usize) -> Result<PoolBlock> {
        let (position, owner) = self.serve(len, None)?;
        // SAFETY: the range is held, and stays taken until the owner is dropped.
        Ok(unsafe { BlockOf::new(position, len, owner) })
    }

    /// A row-major tensor whose contents are left-overs.
    ///
    /// # Errors
    /// As [`Shape::new`] and [`alloc`](Self::alloc).
    pub fn empty<T: Element>(self, dims: &[usize]) -> Result<PoolTensor<T>> {
        self.tensor(Shape::new(T::DTYPE, dims)?)?.typed()
    }

    /// A row-major tensor of zeros.
    ///
    /// # Errors
    /// As [`empty`](Self::empty) and [`TensorOf::zero`].
    pub fn zeros<T: Element>(self, dims: &[usize]) -> Result<PoolTensor<T>> {
        let mut tensor = self.empty(dims)?;
        tensor.zero()?;
        Ok(tensor)
    }

    /// A tensor of any type, order and strides. Its contents are left-overs.
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc), and `InvalidInput` if the strides interleave or repeat elements.
    pub fn tensor(self, shape: Shape) -> Result<PoolTensor<Dyn>> {
        check_nested(&shape)?;
        Ok(TensorOf::new(self.alignment(shape.dtype().alignment()).alloc(shape.byte_len())?, shape))
    }

    /// An empty block that can grow in place to `max_len` bytes. It takes addresses now, and
    /// memory as it grows.
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc). `OutOfMemory` here means that addresses ran out.
    pub fn growable(self, max_len: usize) -> Result<GrowableBlock> {
        let (position, pooled) = self.serve(0, Some(max_len))?;
        // SAFETY: the block is empty.
        Ok(unsafe { BlockOf::new(position, 0, Growable { pooled, max_len }) })
    }

    #[inline(never)]
    fn serve(self, len: usize, claim: Option<usize>) -> Result<(usize, Pooled)> {
        self.try_serve(len, claim).inspect_err(|error| self.shared.note_failure(error))
    }

    fn try_serve(self, len: usize, claim: Option<usize>) -> Result<(usize, Pooled)> {
        let Self { shared, alignment, stream, label } = self;
        let device = &*shared.device;
        if let Some(stream) = stream {
            Stream::check(device.stream(), stream)?;
            device.note_stream(stream);
        }
        let stream = stream.or(device.stream());
        let backtrace = shared.tracking.then(|| Arc::new(Backtrace::force_capture()));

        // A claim shares no page, so that what it does not use can always be returned.
        let unit = claim
            .and_then(|_| device.page_size())
            .map_or(shared.alignment, |page| page.max(shared.alignment));
        let reach = claim.unwrap_or(len);
        let overflow = || {
            error!(
                Overflow,
                "{}: cannot allocate {reach} bytes at alignment {alignment}: the size overflows",
                device.id()
            )
        };
        let size = unit.round_up(reach.saturating_add(shared.gap)).ok_or_else(overflow)?;
        let anywhere = alignment.round_up(shared.base).ok_or_else(overflow)? - shared.base;

        let need = Need { len, reach, size, alignment: alignment.max(unit), stream };
        let greater = (alignment > shared.alignment).then_some(alignment);

        // The owner is made inside, so that a subscriber that panics leaks nothing.
        shared.change(|state| {
            let (node, offset) = if reach == 0 {
                state.counts.allocated(0, 0);
                (NodeId::NONE, anywhere)
            } else {
                let (node, offset) = state.take(device, &need)?;
                if claim.is_some() {
                    state.tails.insert(offset, offset..offset + size);
                }
                state.poison(shared.data, node, 0, len);
                (node, offset)
            };
            let entry = state.ledger.open(len, greater, label, backtrace);
            let plain = entry.is_none() && stream.is_none() && claim.is_none() && reach > 0;
            let extra = (!plain).then(|| {
                Box::new(Extra { streams: stream.map(Streams::new), entry, set_aside: false })
            });
            Ok((shared.base + offset, Pooled { shared: shared.clone(), len, node, extra }))
        })
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { alignment, stream, label, .. } = self;
        f.debug_struct("Request")
            .field("alignment", alignment)
            .field("stream", stream)
            .field("label", label)
            .finish()
    }
}
