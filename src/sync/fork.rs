//! Forking beside other threads.
//!
//! A child has only the thread that forked, so whatever another thread had begun would stay
//! unfinished there for ever. Before a fork, the forking thread therefore waits for the work that
//! has asked it to ([`ForkDelay`]), and then takes every [`Lock`](super::Lock) of the process.
//! Parent and child each unlock them afterwards.

#[cfg(all(unix, not(all(test, loom))))]
pub(crate) use with::*;
#[cfg(not(all(unix, not(all(test, loom)))))]
pub(crate) use without::*;

/// Names the running thread. No other thread ever has the same number, and none has 0.
pub(crate) fn thread_number() -> u64 {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
    static ISSUED: AtomicU64 = AtomicU64::new(0);
    thread_local!(static NUMBER: u64 = ISSUED.fetch_add(1, Relaxed) + 1);
    NUMBER.with(|number| *number)
}

#[cfg(all(unix, not(all(test, loom))))]
mod with {
    use std::cell::{Cell, UnsafeCell};
    use std::collections::BTreeSet;
    use std::sync::atomic::Ordering::{Relaxed, SeqCst};
    use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

    use crate::sync::defer::Quiet;
    use crate::sync::word::{Backoff, Word};

    /// About a millisecond. A lock that stays taken for longer may be waiting for one that the
    /// forking thread has, so that thread lets them all go and starts again.
    const PATIENCE: u32 = 64;

    struct Registry {
        word: Word,
        words: UnsafeCell<BTreeSet<*const Word>>,
    }

    // SAFETY: `word` guards the set, and the words in it are `Sync`.
    unsafe impl Sync for Registry {}

    static REGISTRY: Registry =
        Registry { word: Word::new(), words: UnsafeCell::new(BTreeSet::new()) };
    static FORKS: AtomicUsize = AtomicUsize::new(0);
    static SURVIVOR: AtomicU64 = AtomicU64::new(0);
    /// The threads that are forking, and those that are delaying a fork.
    static FORKING: AtomicUsize = AtomicUsize::new(0);
    static DELAYING: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static DEPTH: Cell<usize> = const { Cell::new(0) });

    fn with_words<R>(work: impl FnOnce(&mut BTreeSet<*const Word>) -> R) -> R {
        static INSTALLED: AtomicBool = AtomicBool::new(false);
        if !INSTALLED.swap(true, SeqCst) {
            // SAFETY: the handlers are sound on any thread, in the order in which they are called.
            unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
        }
        REGISTRY.word.lock();
        let _unlock = scopeguard::guard((), |()| REGISTRY.word.unlock());
        // SAFETY: this thread has the registry's lock.
        work(unsafe { &mut *REGISTRY.words.get() })
    }

    /// # Safety
    /// `word` stays where it is until it is unregistered.
    pub(in crate::sync) unsafe fn register(word: &Word) {
        with_words(|words| words.insert(word));
    }

    pub(in crate::sync) fn unregister(word: &Word) {
        with_words(|words| words.remove(&std::ptr::from_ref(word)));
    }

    /// How many forks lie between the first process and this one.
    #[inline]
    pub(crate) fn forks() -> usize {
        FORKS.load(Relaxed)
    }

    /// The [number](super::thread_number) of the one thread that came through the last fork.
    pub(crate) fn survivor() -> u64 {
        SURVIVOR.load(Relaxed)
    }

    /// Makes a fork wait for as long as it lives, and what its thread defers too.
    pub(crate) struct ForkDelay {
        _quiet: Quiet,
    }

    impl ForkDelay {
        /// Delays nest. The outermost waits for a fork that has begun, so its thread must have no
        /// lock.
        pub fn new() -> Self {
            if DEPTH.replace(DEPTH.get() + 1) == 0 {
                let mut backoff = Backoff::default();
                DELAYING.fetch_add(1, SeqCst);
                while FORKING.load(SeqCst) > 0 {
                    DELAYING.fetch_sub(1, SeqCst);
                    while FORKING.load(SeqCst) > 0 {
                        backoff.pause();
                    }
                    DELAYING.fetch_add(1, SeqCst);
                }
            }
            Self { _quiet: Quiet::new() }
        }
    }

    impl Drop for ForkDelay {
        fn drop(&mut self) {
            if DEPTH.replace(DEPTH.get() - 1) == 1 {
                DELAYING.fetch_sub(1, SeqCst);
            }
        }
    }

    /// # Safety
    /// This thread has the registry's lock for as long as it uses the result.
    unsafe fn words() -> impl Iterator<Item = &'static Word> {
        // SAFETY: the caller's promise; a word is freed only after it is unregistered.
        unsafe { (*REGISTRY.words.get()).iter().map(|&word| &*word) }
    }

    unsafe extern "C" fn prepare() {
        FORKING.fetch_add(1, SeqCst);
        let mut backoff = Backoff::default();
        while DELAYING.load(SeqCst) > DEPTH.get().min(1) {
            backoff.pause();
        }
        loop {
            REGISTRY.word.lock();
            // SAFETY: the registry is locked.
            let Some(busy) = unsafe { words() }.position(|word| !word.wait(PATIENCE)) else {
                return;
            };
            // SAFETY: it still is.
            unsafe { words() }.take(busy).for_each(Word::unlock);
            REGISTRY.word.unlock();
            crate::sync::word::let_others_in();
        }
    }

    unsafe extern "C" fn in_parent() {
        // SAFETY: `prepare` left the registry locked.
        unsafe { words() }.for_each(Word::unlock);
        REGISTRY.word.unlock();
        FORKING.fetch_sub(1, SeqCst);
    }

    unsafe extern "C" fn in_child() {
        // SAFETY: as in the parent.
        unsafe { in_parent() };
        FORKING.store(0, SeqCst);
        DELAYING.store(DEPTH.get().min(1), SeqCst);
        SURVIVOR.store(super::thread_number(), SeqCst);
        FORKS.fetch_add(1, SeqCst);
    }
}

/// Where nothing forks.
#[cfg(not(all(unix, not(all(test, loom)))))]
mod without {
    use crate::sync::defer::Quiet;
    use crate::sync::word::Word;

    pub(in crate::sync) unsafe fn register(_: &Word) {}

    pub(in crate::sync) fn unregister(_: &Word) {}

    pub(crate) fn forks() -> usize {
        0
    }

    pub(crate) fn survivor() -> u64 {
        0
    }

    pub(crate) struct ForkDelay {
        _quiet: Quiet,
    }

    impl ForkDelay {
        pub fn new() -> Self {
            Self { _quiet: Quiet::new() }
        }
    }
}
