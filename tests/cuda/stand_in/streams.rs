//! Streams, which hold their work back, and the events that order them.

use std::collections::VecDeque;

use crate::driver::*;
use crate::work::Work;

const NON_BLOCKING: u32 = 1;
const PER_THREAD: usize = 2;
/// Keys of the GPUs' legacy streams start here.
const FIRST_LEGACY_STREAM: usize = 0x200;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Kind {
    Legacy,
    Blocking,
    #[default]
    NonBlocking,
}

#[derive(Default)]
pub struct Stream {
    pub gpu: usize,
    pub kind: Kind,
    pub queue: VecDeque<Work>,
    /// How much work has run.
    done: usize,
    pub capture: Option<usize>,
    /// Made by the caller, and not destroyed. The work of a destroyed stream still runs.
    pub live: bool,
}

impl Stream {
    /// How much work has been queued in all.
    pub fn end(&self) -> usize {
        self.done + self.queue.len()
    }
}

#[derive(Clone, Copy)]
pub struct Event {
    gpu: usize,
    state: Recorded,
}

#[derive(Clone, Copy)]
enum Recorded {
    Never,
    At { stream: usize, count: usize },
    InCapture { stream: usize, capture: usize, mark: usize },
}

impl Driver {
    /// The key of the stream with this handle, which must be of the current context.
    pub fn stream(&mut self, handle: usize) -> Outcome<usize> {
        let gpu = self.current()?;
        if handle <= PER_THREAD {
            let (key, kind) = match handle {
                PER_THREAD => ((this_thread() << 32) + gpu, Kind::Blocking),
                _ => (FIRST_LEGACY_STREAM + gpu, Kind::Legacy),
            };
            self.streams.entry(key).or_insert_with(|| Stream { gpu, kind, ..Stream::default() });
            return Ok(key);
        }
        let stream = self.streams.get(&handle).filter(|found| found.live).ok_or(INVALID_HANDLE)?;
        require(stream.gpu == gpu, INVALID_CONTEXT)?;
        Ok(handle)
    }

    pub fn queue(&mut self, handle: usize, work: Work) -> Outcome {
        let key = self.stream(handle)?;
        self.order_implicitly(key)?;
        let stream = self.streams.get_mut(&key).unwrap();
        match stream.capture {
            Some(capture) => self.captures.get_mut(&capture).unwrap().add(key, work)?,
            None => {
                self.races.queue(key, &work, &self.memory);
                stream.queue.push_back(work);
            }
        }
        Ok(())
    }

    /// Runs a stream until `count` pieces of work are done, and other streams only as it waits.
    pub fn run(&mut self, key: usize, count: usize) {
        loop {
            let stream = self.streams.get_mut(&key).unwrap();
            if stream.done >= count {
                return;
            }
            let Some(work) = stream.queue.pop_front() else { return };
            stream.done += 1;
            let gpu = stream.gpu;
            if self.perform(gpu, &work).is_err() {
                self.misuse.push(format!("work faulted on memory in {:x?}", work.ranges()));
                self.sticky = Some(ILLEGAL_ADDRESS);
            }
        }
    }

    /// The host waits for the stream.
    pub fn finish(&mut self, key: usize) {
        self.run(key, usize::MAX);
        self.races.see_stream(key);
    }

    /// Newest stream first: the order least likely to hide a missing wait.
    pub fn run_all(&mut self, gpu: Option<usize>) {
        let streams =
            self.streams.iter().filter(|(_, found)| gpu.is_none_or(|gpu| found.gpu == gpu));
        for key in streams.map(|(&key, _)| key).rev().collect::<Vec<_>>() {
            self.finish(key);
        }
        self.streams.values_mut().for_each(|stream| stream.queue.shrink_to_fit());
    }

    /// Where the event was recorded, for the host to ask about or wait for.
    fn awaited(&mut self, event: usize) -> Outcome<Option<(usize, usize)>> {
        self.current()?;
        self.unsafe_during_capture()?;
        match self.events.get(&event).ok_or(INVALID_HANDLE)?.state {
            Recorded::Never => Ok(None),
            Recorded::At { stream, count } => Ok(Some((stream, count))),
            Recorded::InCapture { capture, .. } => Err(self.invalidate(capture, CAPTURED_EVENT)),
        }
    }
}

export! {
    fn cuStreamCreate(driver, handle: *mut usize, flags: u32) {
        require(flags <= NON_BLOCKING, INVALID_VALUE)?;
        let kind = if flags == NON_BLOCKING { Kind::NonBlocking } else { Kind::Blocking };
        let stream = Stream { gpu: driver.current()?, kind, live: true, ..Stream::default() };
        *handle = driver.new_handle();
        driver.streams.insert(*handle, stream);
    }

    fn cuStreamDestroy_v2(driver, handle: usize) {
        driver.streams.get_mut(&handle).filter(|found| found.live).ok_or(INVALID_HANDLE)?.live = false;
    }

    fn cuStreamSynchronize(driver, handle: usize) {
        let key = driver.stream(handle)?;
        if let Some(capture) = driver.streams[&key].capture {
            return Err(driver.invalidate(capture, CAPTURE_UNSUPPORTED));
        }
        driver.unsafe_during_capture()?;
        driver.order_implicitly(key)?;
        driver.finish(key);
        driver.sticky.map_or(Ok(()), Err)?;
    }

    fn cuStreamQuery(driver, handle: usize) {
        let key = driver.stream(handle)?;
        if let Some(capture) = driver.streams[&key].capture {
            return Err(driver.invalidate(capture, CAPTURE_UNSUPPORTED));
        }
        require(driver.streams[&key].queue.is_empty(), NOT_READY)?;
        driver.races.see_stream(key);
    }

    fn cuStreamWaitEvent(driver, handle: usize, event: usize, flags: u32) {
        require(flags == 0, INVALID_VALUE)?;
        let key = driver.stream(handle)?;
        let state = driver.events.get(&event).ok_or(INVALID_HANDLE)?.state;
        match (state, driver.streams[&key].capture) {
            (Recorded::Never, _) => {}
            (Recorded::At { stream, count }, None) => {
                driver.queue(handle, Work::Wait { stream, count })?;
                driver.races.wait_for_event(key, event);
            }
            (Recorded::At { .. }, Some(own)) => return Err(driver.invalidate(own, CAPTURE_ISOLATION)),
            (Recorded::InCapture { stream, capture, mark }, _) => driver.follow(key, stream, capture, mark)?,
        }
    }

    fn cuEventCreate(driver, handle: *mut usize, _flags: u32) {
        let event = Event { gpu: driver.current()?, state: Recorded::Never };
        *handle = driver.new_handle();
        driver.events.insert(*handle, event);
    }

    fn cuEventDestroy_v2(driver, handle: usize) {
        driver.events.remove(&handle).ok_or(INVALID_HANDLE)?;
        driver.races.destroy(handle);
    }

    fn cuEventRecord(driver, event: usize, handle: usize) {
        let key = driver.stream(handle)?;
        driver.order_implicitly(key)?;
        driver.races.record(event, key);
        let stream = &driver.streams[&key];
        let event = driver.events.get_mut(&event).filter(|event| event.gpu == stream.gpu);
        event.ok_or(INVALID_HANDLE)?.state = match stream.capture {
            Some(capture) => {
                let mark = driver.captures.get_mut(&capture).unwrap().nodes.mark(key);
                Recorded::InCapture { stream: key, capture, mark }
            }
            None => Recorded::At { stream: key, count: stream.end() },
        };
    }

    fn cuEventQuery(driver, event: usize) {
        if let Some((stream, count)) = driver.awaited(event)? {
            require(driver.streams[&stream].done >= count, NOT_READY)?;
            driver.races.see_event(event);
        }
    }

    fn cuEventSynchronize(driver, event: usize) {
        if let Some((stream, count)) = driver.awaited(event)? {
            driver.run(stream, count);
            driver.races.see_event(event);
        }
        driver.sticky.map_or(Ok(()), Err)?;
    }
}
