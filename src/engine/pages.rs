//! Who holds each page of one table of the cache, and which pages hold a known prefix. Slots of recurrent state are
//! managed in the same way: a slot is named by the hash of the page that it follows.

use std::collections::{BTreeMap, HashMap};

/// Names the content of a full page: a hash of its tokens and of all before them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct PrefixHash(pub [u8; 32]);

impl PrefixHash {
    /// The hash of the page that follows this one. The first page follows its request's `cache_scope`.
    pub fn next(&self, tokens: &[u32]) -> Self {
        Self(blake3::keyed_hash(&self.0, bytemuck::cast_slice(tokens)).into())
    }
}

#[derive(Default)]
struct Page {
    holders: usize,
    hash: Option<PrefixHash>,
    /// Its place in `PageManager::idle`, while it is there.
    released: u64,
}

/// Each page is in use, idle (it has no holder, but a hash), free, or untouched.
#[derive(Default)]
pub(super) struct PageManager {
    capacity: usize,
    /// The pages that have been touched, which are the lowest.
    pages: Vec<Page>,
    free: Vec<u32>,
    /// Least recently released first.
    idle: BTreeMap<u64, u32>,
    by_hash: HashMap<PrefixHash, u32>,
    releases: u64,
    most_in_use: usize,
}

impl PageManager {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn touched(&self) -> usize {
        self.pages.len()
    }

    pub fn idle(&self) -> usize {
        self.idle.len()
    }

    pub fn in_use(&self) -> usize {
        self.touched() - self.free.len() - self.idle()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.in_use()
    }

    /// A page to write. Fewer than `capacity` must be in use.
    ///
    /// Touching a page costs a CPU its memory for good, so that comes last once `keep_idle` pages are idle.
    pub fn allocate(&mut self, keep_idle: usize) -> u32 {
        let evict = self.touched() == self.capacity || self.idle() > keep_idle.max(self.most_in_use);
        let page = if let Some(page) = self.free.pop() {
            page
        } else if evict {
            let (_, page) = self.idle.pop_first().expect("a page that is touched, not in use and not free is idle");
            self.forget(page);
            page
        } else {
            self.pages.push(Page::default());
            self.touched() as u32 - 1
        };
        self.pages[page as usize].holders = 1;
        self.most_in_use = self.most_in_use.max(self.in_use());
        page
    }

    pub fn contains(&self, hash: &PrefixHash) -> bool {
        self.by_hash.contains_key(hash)
    }

    /// Whether more than one request holds a page.
    pub fn is_shared(&self, page: u32) -> bool {
        self.pages[page as usize].holders > 1
    }

    pub fn is_published(&self, page: u32) -> bool {
        self.pages[page as usize].hash.is_some()
    }

    /// Takes a share in the page that holds `hash`, if there is one.
    pub fn share(&mut self, hash: &PrefixHash) -> Option<u32> {
        let page = *self.by_hash.get(hash)?;
        let entry = &mut self.pages[page as usize];
        if entry.holders == 0 {
            self.idle.remove(&entry.released);
        }
        entry.holders += 1;
        Some(page)
    }

    /// Offers a full page, which nobody will write again, to later requests.
    pub fn publish(&mut self, page: u32, hash: PrefixHash) {
        if *self.by_hash.entry(hash).or_insert(page) == page {
            self.pages[page as usize].hash = Some(hash);
        }
    }

    /// Takes `hash` out of the prefix cache, whether or not its page is in use.
    pub fn withdraw(&mut self, hash: &PrefixHash) {
        if let Some(page) = self.share(hash) {
            self.forget(page);
            self.release(page);
        }
    }

    /// Withdraws a page that is in use from the prefix cache.
    pub fn forget(&mut self, page: u32) {
        if let Some(hash) = self.pages[page as usize].hash.take() {
            self.by_hash.remove(&hash);
        }
    }

    /// Empties the prefix cache.
    pub fn forget_all(&mut self) {
        for (_, page) in self.by_hash.drain() {
            self.pages[page as usize].hash = None;
        }
        self.free.extend(std::mem::take(&mut self.idle).into_values());
    }

    /// Gives up a share in a page. Idle pages are overwritten in the order of their release.
    pub fn release(&mut self, page: u32) {
        let entry = &mut self.pages[page as usize];
        entry.holders -= 1;
        if entry.holders > 0 {
            return;
        }
        if entry.hash.is_some() {
            self.releases += 1;
            entry.released = self.releases;
            self.idle.insert(self.releases, page);
        } else {
            self.free.push(page);
        }
    }
}
