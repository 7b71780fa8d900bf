//! Dividing a model's layers over devices, in order and by free memory.

use std::collections::HashSet;
use std::ops::Range;

use super::load::free_memory;
use super::program::{Action, Instruction, Program};
use crate::checkpoint::description::{Description, WeightSpec};
use crate::{Device, Error, Numerics, Result};

/// A GPU's weights take more of its free memory than this only if the other devices can't take them. The rest is for the
/// cache and the activations.
const GPU_WEIGHTS_PERCENT: usize = 75;

/// The part of a model that one device runs. The first also embeds the tokens, and the last makes the logits.
pub(super) struct Share {
    pub layers: Range<usize>,
    pub is_last: bool,
    /// Its part of the program's trunk.
    pub trunk: Range<usize>,
    /// The names of the weights that it needs.
    pub weights: HashSet<String>,
    /// Indices into [`Program::cache`], ascending.
    pub cache_layers: Vec<usize>,
    /// Indices into [`Program::recurrent`], ascending.
    pub state_layers: Vec<usize>,
}

impl Share {
    pub fn new(description: &Description, program: &Program, layers: Range<usize>) -> Self {
        let (trunk, is_last) = (&program.trunk.instructions, layers.end == description.layers.len());
        let start_of = |layer| trunk.iter().position(|instruction| instruction.layer == Some(layer));
        let start = start_of(layers.start).filter(|_| layers.start > 0).unwrap_or(0);
        let end = start_of(layers.end).unwrap_or(trunk.len());
        let (mut cache_layers, mut state_layers) = (Vec::new(), Vec::new());
        for Instruction { action, .. } in &trunk[start..end] {
            match *action {
                Action::Attend(attend) if !cache_layers.contains(&attend.cache_layer) => {
                    cache_layers.push(attend.cache_layer);
                }
                Action::DeltaNet(recur) => state_layers.push(recur.state_layer),
                _ => {}
            }
        }
        let weights = Weights::new(description);
        let ends = weights.ends(layers.start == 0, is_last);
        let weights = ends.chain(weights.layers[layers.clone()].iter().flatten()).map(|(name, _)| name.clone());
        Self { weights: weights.collect(), layers, is_last, trunk: start..end, cache_layers, state_layers }
    }
}

/// The name and the bytes of each weight, by where it is used.
struct Weights {
    /// Before the first layer.
    entry: Vec<(String, usize)>,
    layers: Vec<Vec<(String, usize)>>,
    /// After the last layer. A tied embedding is in `entry` too.
    exit: Vec<(String, usize)>,
}

impl Weights {
    fn new(description: &Description) -> Self {
        let named = |weight: WeightSpec| (weight.name().to_owned(), weight.bytes());
        let layers: Vec<Vec<_>> =
            description.layers.iter().map(|layer| layer.weights().into_iter().map(named).collect()).collect();
        let mut exit: Vec<_> = description.final_norm.weights().map(named).collect();
        exit.push(named(WeightSpec::Matrix(description.head().clone())));
        let mut later: HashSet<_> = layers.iter().flatten().chain(&exit).map(|(name, _)| name.as_str()).collect();
        later.remove(description.embedding.name());
        let entry = description.weights().into_iter().map(named).filter(|(name, _)| !later.contains(name.as_str()));
        Self { entry: entry.collect(), layers, exit }
    }

    /// Those outside the layers that a device needs, each once.
    fn ends(&self, is_first: bool, is_last: bool) -> impl Iterator<Item = &(String, usize)> {
        let entry = self.entry.iter().filter(move |weight| is_first && !(is_last && self.exit.contains(weight)));
        entry.chain(self.exit.iter().filter(move |_| is_last))
    }
}

/// What a division must know of a device.
#[derive(Clone, Copy)]
struct Room {
    free: usize,
    is_cpu: bool,
}

impl Room {
    /// What it costs to put so many bytes here. Divisions are compared by their sums, the first item first: they must
    /// fit, then leave the GPUs room, then spare the CPU, and then be in proportion to free memory.
    fn cost(self, bytes: usize) -> [u128; 4] {
        let beyond = |limit: usize| bytes.saturating_sub(limit) as u128;
        let (crowded, slow) =
            if self.is_cpu { (0, beyond(0)) } else { (beyond(self.free / 100 * GPU_WEIGHTS_PERCENT), 0) };
        [beyond(self.free), crowded, slow, (beyond(0) * beyond(0) / self.free.max(1) as u128).min(1 << 100)]
    }
}

/// A model's weights, and the devices that they must fit.
pub(super) struct Division<'a> {
    name: &'a str,
    devices: &'a [Device],
    rooms: Vec<Room>,
    weights: Weights,
    /// The layers at which a device may start, and then the count of layers.
    bounds: Vec<usize>,
    /// The bytes of all the layers before each one.
    before: Vec<usize>,
}

impl<'a> Division<'a> {
    pub fn new(name: &'a str, description: &Description, program: &Program, devices: &'a [Device]) -> Result<Self> {
        let room = |device: &Device| Ok(Room { free: free_memory(device)?, is_cpu: device.is_cpu() });
        let (weights, mut before) = (Weights::new(description), vec![0]);
        for (layer, weights) in weights.layers.iter().enumerate() {
            before.push(total(weights).saturating_add(before[layer]));
        }
        let (rooms, bounds) = (devices.iter().map(room).collect::<Result<_>>()?, bounds(program, weights.layers.len()));
        Ok(Self { name, devices, rooms, weights, bounds, before })
    }

    /// Each device's layers: as many as `counts` says, or else by free memory.
    pub fn layers(&self, counts: Option<&[usize]>) -> Result<Vec<Range<usize>>> {
        let (name, layers, devices) = (self.name, self.weights.layers.len(), self.devices.len());
        let most = self.bounds.len() - 1;
        let refuse = |problem| Err(Error::Parameter { name: "device", problem });
        if !(1..=most).contains(&devices) {
            let why = if most < layers { ", and those that share a cache stay together" } else { "" };
            return refuse(format!(
                "must name from 1 to {most} devices, not {devices}: {name} has {layers} layers{why}"
            ));
        }
        let ends = match counts {
            None => self.cheapest(),
            Some(counts) => {
                let sums =
                    (1..=counts.len()).map(|count| counts[..count].iter().copied().fold(0, usize::saturating_add));
                let ends: Vec<_> = [0].into_iter().chain(sums).collect();
                if counts.len() != devices || counts.contains(&0) || ends[devices] != layers {
                    return refuse(format!("must divide {layers} layers over {devices} devices, not {counts:?}"));
                }
                if let Some(layer) = ends.iter().find(|end| !self.bounds.contains(end)) {
                    return refuse(format!(
                        "can't change at layer {layer} of {name}, which is among layers that share a cache"
                    ));
                }
                ends
            }
        };
        let ranges: Vec<_> = ends.windows(2).map(|pair| pair[0]..pair[1]).collect();
        let fits = ranges.iter().zip(&self.rooms).all(|(layers, room)| self.bytes(layers) <= room.free);
        if fits { Ok(ranges) } else { Err(self.too_large(&ranges)) }
    }

    fn bytes(&self, layers: &Range<usize>) -> usize {
        let ends = total(self.weights.ends(layers.start == 0, layers.end == self.weights.layers.len()));
        ends.saturating_add(self.before[layers.end] - self.before[layers.start])
    }

    /// Where each device starts in the division that costs least, and then the count of layers.
    fn cheapest(&self) -> Vec<usize> {
        // For each bound, the cheapest way for the devices so far to end there.
        let mut best = vec![([0_u128; 4], vec![0])];
        for (device, room) in self.rooms.iter().enumerate() {
            let ending_at = |&end: &usize| {
                let ways = best.iter().filter_map(|(cost, starts)| {
                    let layers = Some(starts[device]..end).filter(|layers| !layers.is_empty())?;
                    let more = room.cost(self.bytes(&layers));
                    Some((std::array::from_fn(|item| cost[item] + more[item]), starts))
                });
                ways.min().map(|(cost, starts)| (cost, [starts, &[end][..]].concat()))
            };
            best = self.bounds.iter().filter_map(ending_at).collect();
        }
        best.pop().expect("there are more bounds than devices").1
    }

    fn too_large(&self, ranges: &[Range<usize>]) -> Error {
        let gib = |bytes: usize| format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30));
        let needed = ranges.iter().map(|layers| self.bytes(layers)).fold(0, usize::saturating_add);
        let free = |(device, room): (&Device, &Room)| format!("{} has {} free", device.name(), gib(room.free));
        let free: Vec<_> = self.devices.iter().zip(&self.rooms).map(free).collect();
        let narrower =
            if self.devices[0].numerics() == Numerics::Int8 { "a GGUF with fewer bits" } else { "--numerics int8" };
        Error::Model(format!(
            "{} is too large for memory: its weights need {}, and {}. Divide it over more devices, as in --device \
             cuda:0,cuda:1,cpu, or use {narrower}",
            self.name,
            gib(needed),
            free.join(" and "),
        ))
    }
}

fn total<'a>(weights: impl IntoIterator<Item = &'a (String, usize)>) -> usize {
    weights.into_iter().fold(0, |total, &(_, bytes)| total.saturating_add(bytes))
}

/// The layers before which no cache is written that they or later layers read, and then the count of layers.
fn bounds(program: &Program, layers: usize) -> Vec<usize> {
    let (mut writers, mut may_start) = (vec![None; program.cache.len()], vec![true; layers + 1]);
    for instruction in program.trunk.instructions.iter().chain(&program.tail.instructions) {
        if let (Action::Attend(attend), Some(layer)) = (&instruction.action, instruction.layer) {
            let writer = *writers[attend.cache_layer].get_or_insert(layer);
            may_start[writer + 1..layer + 1].fill(false);
        }
    }
    (0..=layers).filter(|&layer| may_start[layer]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Checkpoint;

    /// The layers that each device gets of a model of 28, given its free MiB. The CPU's are negative.
    fn counts(free: &[isize]) -> Result<Vec<usize>> {
        let checkpoint = Checkpoint::open("random:qwen3-0.6b")?;
        let description = checkpoint.description();
        let devices = free.iter().map(|_| Device::reference(Default::default())).collect::<Result<Vec<_>>>()?;
        let rooms = free.iter().map(|&mib| Room { free: mib.unsigned_abs() << 20, is_cpu: mib < 0 }).collect();
        let division = Division { rooms, ..Division::new("it", description, &Program::new(description), &devices)? };
        Ok(division.layers(None)?.iter().map(Range::len).collect())
    }

    /// A layer takes 30 MiB, and the tied embedding 297 on the first device and again on the last.
    #[test]
    fn gpus_share_by_free_memory_and_the_cpu_takes_what_would_crowd_them() -> Result<()> {
        assert_eq!(counts(&[8000, 8000])?, [14, 14]);
        assert_eq!(counts(&[8000, 4000])?, [22, 6]);
        assert_eq!(counts(&[8000, 8000, -100_000])?, [9, 18, 1]);
        assert_eq!(counts(&[800, 400, -100_000])?, [10, 9, 9]);
        assert_eq!(counts(&[-100_000, 800])?, [18, 10]);
        assert_eq!(counts(&[900, -600])?, [18, 10]);
        assert_eq!(counts(&[1137])?, [28]);
        for too_small in [&[1136][..], &[700, 700], &[300, 8000]] {
            let error = counts(too_small).unwrap_err().to_string();
            assert!(["too large", "--device cuda:0,cuda:1,cpu", "int8"].iter().all(|words| error.contains(words)));
        }
        Ok(())
    }
}
