//! The nodes of a graph that is being captured, and the order in which a replay runs them.

use std::collections::{BTreeMap, BTreeSet};

use crate::driver::*;
use crate::user_objects::UserObject;
use crate::work::Work;

/// A node's handle is its capture's, shifted by this, plus its index.
const INDEX_BITS: usize = 32;
/// The size of `CUgraphEdgeData`, in which zeros mean an ordinary dependency.
const EDGE_BYTES: usize = 8;

#[derive(Default)]
pub struct Nodes {
    /// Each piece of work, with the indexes of the nodes that it depends on.
    all: Vec<(Work, BTreeSet<usize>)>,
    /// For each stream, the nodes that its next work will depend on.
    ends: BTreeMap<usize, BTreeSet<usize>>,
    /// The ends of a stream each time an event was recorded on it.
    marks: Vec<BTreeSet<usize>>,
    /// The last list of handles given to the caller.
    answer: Vec<usize>,
}

impl Nodes {
    pub fn add(&mut self, stream: usize, work: Work) {
        let earlier = self.ends.insert(stream, BTreeSet::from([self.all.len()]));
        self.all.push((work, earlier.unwrap_or_default()));
    }

    pub fn mark(&mut self, stream: usize) -> usize {
        self.marks.push(self.ends.get(&stream).cloned().unwrap_or_default());
        self.marks.len() - 1
    }

    pub fn wait(&mut self, stream: usize, mark: usize) {
        self.ends.entry(stream).or_default().extend(&self.marks[mark]);
    }

    /// The newest node that is ready runs first: the order least likely to hide a missing edge.
    pub fn in_order(self) -> Graph {
        let mut awaited: Vec<_> = self.all.iter().map(|(_, earlier)| earlier.len()).collect();
        let mut later = vec![Vec::new(); self.all.len()];
        for (node, (_, earlier)) in self.all.iter().enumerate() {
            earlier.iter().for_each(|&other| later[other].push(node));
        }
        let mut ready: BTreeSet<_> = (0..later.len()).filter(|&node| awaited[node] == 0).collect();
        let (mut graph, mut places) = (Graph::default(), vec![0; later.len()]);
        while let Some(node) = ready.pop_last() {
            let (work, earlier) = &self.all[node];
            places[node] = graph.work.len();
            graph.push(work.clone(), earlier.iter().map(|&other| places[other]));
            later[node].iter().for_each(|&next| awaited[next] -= 1);
            ready.extend(later[node].iter().filter(|&&next| awaited[next] == 0));
        }
        graph
    }
}

/// A graph that has been captured.
#[derive(Default)]
pub struct Graph {
    /// In the order of a replay.
    pub work: Vec<Work>,
    /// For each piece, a bit for each earlier one that a path of edges leads from.
    ancestors: Vec<Vec<u64>>,
    pub user_objects: Vec<UserObject>,
}

impl Graph {
    fn push(&mut self, work: Work, parents: impl Iterator<Item = usize>) {
        let mut bits = vec![0; self.work.len().div_ceil(64)];
        for parent in parents {
            bits[parent / 64] |= 1 << (parent % 64);
            bits.iter_mut().zip(&self.ancestors[parent]).for_each(|(own, more)| *own |= more);
        }
        self.work.push(work);
        self.ancestors.push(bits);
    }

    /// Whether `later` depends on `earlier`, which runs before it.
    pub fn precedes(&self, earlier: usize, later: usize) -> bool {
        self.ancestors[later][earlier / 64] & 1 << (earlier % 64) != 0
    }
}

unsafe fn give<T>(pointer: *mut T, value: T) {
    if !pointer.is_null() {
        *pointer = value;
    }
}

export! {
    fn cuStreamGetCaptureInfo_v3(
        driver, handle: usize, status: *mut u32, id: *mut usize, graph: *mut usize,
        ends: *mut *const usize, edges: *mut *const u8, count: *mut usize,
    ) {
        let key = driver.stream(handle)?;
        require(driver.captures_in_the_way(key).is_empty(), CAPTURE_IMPLICIT)?;
        *status = 0;
        if let Some(number) = driver.streams[&key].capture {
            let capture = driver.captures.get_mut(&number).unwrap();
            *status = 1 + u32::from(capture.invalidated);
            let nodes = &mut capture.nodes;
            let indexes = nodes.ends.get(&key).into_iter().flatten();
            nodes.answer = indexes.map(|index| (number << INDEX_BITS) + index).collect();
            give(count, nodes.answer.len());
            // As many zeros follow, for the edges.
            let len = nodes.answer.len();
            nodes.answer.resize(2 * len, 0);
            give(ends, nodes.answer.as_ptr());
            give(edges, nodes.answer[len..].as_ptr().cast());
            give(id, number);
            give(graph, number);
        }
    }

    fn cuGraphNodeGetDependencies_v2(
        driver, node: usize, earlier: *mut usize, edges: *mut u8, count: *mut usize,
    ) {
        let (number, index) = (node >> INDEX_BITS, node % (1 << INDEX_BITS));
        let nodes = &driver.captures.get(&number).ok_or(INVALID_VALUE)?.nodes;
        let (_, indexes) = nodes.all.get(index).ok_or(INVALID_VALUE)?;
        if earlier.is_null() {
            require(edges.is_null(), INVALID_VALUE)?;
            *count = indexes.len();
            return Ok(());
        }
        *count = indexes.len().min(*count);
        for (at, index) in indexes.iter().take(*count).enumerate() {
            *earlier.add(at) = (number << INDEX_BITS) + index;
        }
        if !edges.is_null() {
            edges.write_bytes(0, *count * EDGE_BYTES);
        }
    }

    // Only counts them.
    fn cuGraphGetNodes(driver, graph: usize, nodes: *mut usize, count: *mut usize) {
        require(nodes.is_null(), NOT_SUPPORTED)?;
        *count = driver.graphs.get(&graph).ok_or(INVALID_VALUE)?.work.len();
    }
}
