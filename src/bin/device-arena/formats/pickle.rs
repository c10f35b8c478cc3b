//! The plain data in a pickle: dictionaries, lists, whole numbers and known words.
//!
//! A pickle is a program for a stack machine. `repugnant-pickle` decodes its instructions, and this
//! file follows those that build plain data. One that would import or call anything is an error.
//!
//! Most of a snapshot is stack traces, and a tree of all its values would take ten times the file's
//! size. So the caller lists the words that it knows. An entry under any other key is dropped as it
//! is read, and so is a dictionary in a list if that leaves it empty. What the file shares stays
//! shared, and nothing here recurses, so neither sharing nor nesting can blow up.

use std::io::{self, Read};

use repugnant_pickle::ops::PickleOp as Op;
use repugnant_pickle::parsers::parse_op;

/// The most memory for what is kept.
const MAX_KEPT_BYTES: usize = 1 << 30;

/// The file is read in pieces of this size.
const PIECE_BYTES: u64 = 1 << 20;

/// The longest instruction, and so the longest string.
const MAX_INSTRUCTION_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value {
    Number(u64),
    /// A string, by its place among the caller's words.
    Word(u8),
    /// By its place in [`Pickle::containers`].
    Dictionary(u32),
    List(u32),
    /// A value that is not kept.
    Other,
}

/// A value with the word that is its key. In a list the key means nothing.
type Entry = (u8, Value);

pub struct Pickle {
    words: &'static [&'static str],
    containers: Vec<Vec<Entry>>,
    pub root: Value,
}

impl Pickle {
    /// Keeps the entries whose keys are among `words`, of which there are at most 256.
    pub fn read(mut source: impl Read, words: &'static [&'static str]) -> Result<Self, String> {
        let mut machine = Machine { words, ..Machine::default() };
        // The bytes that are read but not yet decoded, and the position of the first in the file.
        let (mut waiting, mut position) = (Vec::new(), 0);
        loop {
            let piece = source.by_ref().take(PIECE_BYTES.max(waiting.len() as u64));
            let added = { piece }.read_to_end(&mut waiting).map_err(|cause| cause.to_string())?;
            let mut rest = &waiting[..];
            while let Ok((after, instruction)) = parse_op::<()>(rest) {
                let at_byte = |fault: Fault| fault.explain(position);
                if instruction == Op::STOP {
                    let root = machine.pop().map_err(at_byte)?;
                    // Only at its end does a packed file check what it has unpacked.
                    io::copy(&mut source.take(PIECE_BYTES), &mut io::sink())
                        .map_err(|cause| cause.to_string())?;
                    return Ok(Self { words, containers: machine.containers, root });
                }
                machine.follow(instruction).map_err(at_byte)?;
                (position, rest) = (position + rest.len() - after.len(), after);
            }
            if added == 0 || rest.len() > MAX_INSTRUCTION_BYTES {
                return Err(Fault::Damaged.explain(position));
            }
            waiting.drain(..waiting.len() - rest.len());
        }
    }

    /// The value under `key`, if `dictionary` is one and has it.
    pub fn get(&self, dictionary: Value, key: &str) -> Option<Value> {
        debug_assert!(self.words.contains(&key));
        let Value::Dictionary(at) = dictionary else { return None };
        let is_wanted = |(word, _): &&Entry| self.words[usize::from(*word)] == key;
        self.containers[at as usize].iter().find(is_wanted).map(|&(_, value)| value)
    }

    pub fn number(&self, dictionary: Value, key: &str) -> Option<u64> {
        if let Value::Number(number) = self.get(dictionary, key)? { Some(number) } else { None }
    }

    pub fn word(&self, dictionary: Value, key: &str) -> Option<&'static str> {
        let Value::Word(word) = self.get(dictionary, key)? else { return None };
        Some(self.words[usize::from(word)])
    }

    /// The lists and dictionaries in `list`. What is no list has none.
    pub fn items(&self, list: Option<Value>) -> impl DoubleEndedIterator<Item = Value> {
        let entries = match list {
            Some(Value::List(at)) => &self.containers[at as usize][..],
            _ => &[],
        };
        entries.iter().map(|&(_, value)| value)
    }
}

enum Fault {
    Damaged,
    NotPlainData,
    TooLarge,
}

impl Fault {
    fn explain(self, byte: usize) -> String {
        match self {
            Self::Damaged => format!("the pickle is cut short or damaged at byte {byte}"),
            Self::NotPlainData => format!(
                "this pickle is no memory snapshot: at byte {byte} it has a Python object, as a saved model does; nothing in it was run"
            ),
            Self::TooLarge => format!(
                "a snapshot can take at most {} GiB to read, which is over two million events, and this one passes that at byte {byte}; record it with a lower max_entries",
                MAX_KEPT_BYTES >> 30
            ),
        }
    }
}

#[derive(Default)]
struct Machine {
    words: &'static [&'static str],
    containers: Vec<Vec<Entry>>,
    stack: Vec<Value>,
    /// Heights of the stack. Some instructions take every value above the last of these.
    marks: Vec<usize>,
    /// The values that a later instruction may refer to, by number.
    memo: Vec<Value>,
    kept: Kept,
}

/// The bytes that the machine's vectors have taken.
#[derive(Default)]
struct Kept(usize);

impl Kept {
    fn push<T>(&mut self, vector: &mut Vec<T>, item: T) -> Result<(), Fault> {
        if vector.len() == vector.capacity() {
            let more = (vector.len() / 4).max(3);
            self.0 += more * size_of::<T>();
            if self.0 > MAX_KEPT_BYTES {
                return Err(Fault::TooLarge);
            }
            vector.reserve_exact(more);
        }
        vector.push(item);
        Ok(())
    }
}

impl Machine {
    /// These are the instructions that Python writes for plain data, in protocols 2 to 5.
    fn follow(&mut self, instruction: Op) -> Result<(), Fault> {
        let value = match instruction {
            Op::PROTO(_) | Op::FRAME(_) => return Ok(()),
            Op::MARK => return self.kept.push(&mut self.marks, self.stack.len()),
            Op::MEMOIZE => return self.remember(self.memo.len()),
            Op::BINPUT(number) => return self.remember(number.into()),
            Op::LONG_BINPUT(number) => return self.remember(number as usize),
            Op::APPEND => return self.fill(self.below(1)?),
            Op::SETITEM => return self.fill(self.below(2)?),
            Op::APPENDS | Op::SETITEMS | Op::ADDITEMS => {
                let mark = self.mark()?;
                return self.fill(mark);
            }

            Op::BINGET(number) => *self.memo.get(usize::from(number)).ok_or(Fault::Damaged)?,
            Op::LONG_BINGET(number) => *self.memo.get(number as usize).ok_or(Fault::Damaged)?,
            Op::EMPTY_DICT => Value::Dictionary(self.container()?),
            Op::EMPTY_LIST => Value::List(self.container()?),
            Op::BININT1(number) => Value::Number(number.into()),
            Op::BININT2(number) => Value::Number(number.into()),
            Op::BININT(number) => number.try_into().map_or(Value::Other, Value::Number),
            Op::LONG1(bytes) => long(bytes),
            Op::SHORT_BINUNICODE(text) | Op::BINUNICODE(text) | Op::BINUNICODE8(text) => {
                let word = self.words.iter().position(|word| *word == text);
                word.map_or(Value::Other, |word| Value::Word(word as u8))
            }

            Op::TUPLE1 => self.discard(self.below(1)?),
            Op::TUPLE2 => self.discard(self.below(2)?),
            Op::TUPLE3 => self.discard(self.below(3)?),
            Op::TUPLE | Op::FROZENSET => {
                let mark = self.mark()?;
                self.discard(mark)
            }
            Op::NONE | Op::NEWTRUE | Op::NEWFALSE | Op::BINFLOAT(_) | Op::LONG4(_) => Value::Other,
            Op::SHORT_BINBYTES(_) | Op::BINBYTES(_) | Op::EMPTY_TUPLE | Op::EMPTY_SET => {
                Value::Other
            }
            Op::GLOBAL(..) | Op::STACK_GLOBAL | Op::BINPERSID => return Err(Fault::NotPlainData),
            _ => return Err(Fault::Damaged),
        };
        self.kept.push(&mut self.stack, value)
    }

    fn pop(&mut self) -> Result<Value, Fault> {
        self.stack.pop().ok_or(Fault::Damaged)
    }

    /// The height of the stack without its top `count` values.
    fn below(&self, count: usize) -> Result<usize, Fault> {
        self.stack.len().checked_sub(count).ok_or(Fault::Damaged)
    }

    /// Takes the last mark.
    fn mark(&mut self) -> Result<usize, Fault> {
        self.marks.pop().filter(|&mark| mark <= self.stack.len()).ok_or(Fault::Damaged)
    }

    /// Drops the values above `height`, which make up one that is not kept.
    fn discard(&mut self, height: usize) -> Value {
        self.stack.truncate(height);
        Value::Other
    }

    fn container(&mut self) -> Result<u32, Fault> {
        self.kept.push(&mut self.containers, Vec::new())?;
        Ok(self.containers.len() as u32 - 1)
    }

    /// Puts the top value in the memo. Python numbers these in order.
    fn remember(&mut self, number: usize) -> Result<(), Fault> {
        let top = self.stack.last().filter(|_| number == self.memo.len());
        self.kept.push(&mut self.memo, *top.ok_or(Fault::Damaged)?)
    }

    /// Moves the values above `height` into the list or dictionary just under them.
    fn fill(&mut self, height: usize) -> Result<(), Fault> {
        let (under, values) = self.stack.split_at(height);
        match *under.last().ok_or(Fault::Damaged)? {
            Value::List(list) => {
                for &value in values {
                    let is_kept = match value {
                        Value::Dictionary(at) => !self.containers[at as usize].is_empty(),
                        other => matches!(other, Value::List(_)),
                    };
                    if is_kept {
                        self.kept.push(&mut self.containers[list as usize], (0, value))?;
                    }
                }
            }
            Value::Dictionary(dictionary) => {
                let entries = &mut self.containers[dictionary as usize];
                for pair in values.chunks(2) {
                    if let [Value::Word(key), value] = *pair {
                        entries.retain(|&(other, _)| other != key);
                        self.kept.push(entries, (key, value))?;
                    }
                }
            }
            _ => {}
        }
        self.stack.truncate(height);
        Ok(())
    }
}

/// A number in two's complement, lowest byte first. It is kept if it fits a `u64`.
fn long(bytes: &[u8]) -> Value {
    let (low, high) = bytes.split_at(bytes.len().min(8));
    if bytes.last().is_some_and(|&last| last >= 0x80) || high.iter().any(|&byte| byte != 0) {
        return Value::Other;
    }
    Value::Number(low.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}
