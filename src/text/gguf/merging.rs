//! Joining neighbouring pieces of a word, the best pair first, until no pair can be joined.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

const NONE: u32 = u32::MAX;

/// A word as the vocabulary spells it. One value serves for word after word, to keep its memory.
#[derive(Default)]
pub(super) struct Word {
    spelling: String,
    /// One for each character. A piece that has been joined to the one before it is empty.
    pieces: Vec<Piece>,
    /// The rank of a pair, its first piece, and where it ended when it was found.
    pairs: BinaryHeap<Reverse<(u32, u32, u32)>>,
}

#[derive(Clone, Copy)]
struct Piece {
    start: u32,
    end: u32,
    previous: u32,
    next: u32,
    /// The byte of the text that it comes from.
    origin: u32,
}

impl Word {
    /// Starts on a word. Each character comes with the byte of the text that it stands for.
    pub fn spell(&mut self, characters: impl Iterator<Item = (usize, char)>) {
        self.spelling.clear();
        self.pieces.clear();
        for (index, (origin, character)) in (0_u32..).zip(characters) {
            let start = self.spelling.len() as u32;
            self.spelling.push(character);
            let (end, previous) = (self.spelling.len() as u32, index.checked_sub(1).unwrap_or(NONE));
            self.pieces.push(Piece { start, end, previous, next: index + 1, origin: origin as u32 });
        }
    }

    pub fn spelling(&self) -> &str {
        &self.spelling
    }

    /// Joins pairs, by the lowest rank and then from the left. `rank` gets a pair's text, and the length of its first piece.
    pub fn merge(&mut self, rank: &mut dyn FnMut(&[u8], usize) -> Option<u32>) {
        for first in 0..self.pieces.len() as u32 {
            self.offer(first, rank);
        }
        while let Some(Reverse((_, first, end))) = self.pairs.pop() {
            let left = self.pieces[first as usize];
            let Some(right) = self.pieces.get_mut(left.next as usize) else { continue };
            if left.start == left.end || right.end != end {
                continue;
            }
            let next = right.next;
            right.end = right.start;
            self.pieces[first as usize] = Piece { end, next, ..left };
            if let Some(after) = self.pieces.get_mut(next as usize) {
                after.previous = first;
            }
            self.offer(left.previous, rank);
            self.offer(first, rank);
        }
    }

    /// Each piece, with the byte of the text that it comes from.
    pub fn pieces(&self) -> impl Iterator<Item = (usize, &str)> {
        let left = self.pieces.iter().filter(|piece| piece.start < piece.end);
        left.map(|piece| (piece.origin as usize, &self.spelling[piece.start as usize..piece.end as usize]))
    }

    fn offer(&mut self, first: u32, rank: &mut dyn FnMut(&[u8], usize) -> Option<u32>) {
        let Some(left) = self.pieces.get(first as usize) else { return };
        let Some(right) = self.pieces.get(left.next as usize) else { return };
        let pair = &self.spelling.as_bytes()[left.start as usize..right.end as usize];
        if let Some(rank) = rank(pair, (left.end - left.start) as usize) {
            self.pairs.push(Reverse((rank, first, right.end)));
        }
    }
}
