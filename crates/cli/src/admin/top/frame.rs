//! One view of `shoal top`, from two looks at the fleet.

use std::{cmp::Reverse, collections::BTreeMap};

use anstyle::{AnsiColor, Style};
use serde::Serialize;
use shoal_api::v1;
use shoal_sharding::Slot;
use tokio::time::Instant;

use crate::admin::{
    output::{Cell, Column, Row, Show, counted, headed, rows, style_of, table},
    printable,
    views::StatusView,
};

/// From an empty slot to the heaviest. The steps are even on a logarithmic scale, as loads are very uneven.
const SHADES: [char; 5] = ['·', '░', '▒', '▓', '█'];
const MOVING: char = '>';
const UNSERVED: char = '!';

/// Four rows, which leave room for the rest on a terminal of 80 by 24.
const SLOTS_IN_A_ROW: usize = 64;

/// Red is kept for what is unserved.
const COLOURS: [AnsiColor; 10] = {
    use AnsiColor::*;
    [Cyan, Magenta, Green, Yellow, Blue, BrightCyan, BrightMagenta, BrightGreen, BrightYellow, BrightBlue]
};

/// Without `-o wide`.
const MAX_QUEUES: usize = 8;

pub struct Sample {
    pub status: v1::FleetStatus,
    pub workers: Vec<v1::WorkerQueues>,
    pub at: Instant,
}

#[derive(Serialize)]
pub struct Frame {
    #[serde(skip)]
    headline: String,
    workers: Vec<WorkerLine>,
    queues: Vec<QueueLine>,
    moves: Vec<MoveLine>,
    slots: Vec<v1::ShardStatus>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Work {
    waiting: u64,
    running: u64,
    failing: u64,
    reconciles_per_second: f64,
}

#[derive(Serialize)]
struct WorkerLine {
    name: String,
    state: String,
    shards: u32,
    objects: u64,
    load: u64,
    /// Unless it did not answer.
    work: Option<Work>,
}

#[derive(Serialize)]
struct QueueLine {
    name: String,
    work: Work,
}

#[derive(Serialize)]
struct MoveLine {
    state: String,
    from: String,
    to: String,
    shards: usize,
}

impl Work {
    const COLUMNS: [&str; 4] = ["QUEUED", "RUNNING", "FAILING", "RUNS/S"];

    fn add(&mut self, queue: &v1::Queue, rate: f64) {
        self.waiting = self.waiting.saturating_add(queue.waiting);
        self.running = self.running.saturating_add(queue.running);
        self.failing = self.failing.saturating_add(queue.failing);
        self.reconciles_per_second += rate;
    }

    fn cells(self) -> [String; 4] {
        let Self { waiting, running, failing, reconciles_per_second } = self;
        [waiting.to_string(), running.to_string(), failing.to_string(), format!("{reconciles_per_second:.1}")]
    }
}

impl Frame {
    pub fn new(fleet: &str, now: &Sample, before: &Sample) -> Self {
        let (status, seconds) = (&now.status, (now.at - before.at).as_secs_f64());
        let (mut by_worker, mut by_queue) = (BTreeMap::<&str, Work>::new(), BTreeMap::<&str, Work>::new());
        for worker in &now.workers {
            let earlier = before.workers.iter().find(|it| it.name == worker.name).map_or(&[][..], |it| &it.queues);
            let total = by_worker.entry(&worker.name).or_default();
            for (at, queue) in worker.queues.iter().enumerate() {
                // A worker that has restarted counts from zero again.
                let done = earlier.get(at).map_or(0, |earlier| queue.reconciles.saturating_sub(earlier.reconciles));
                let rate = if done == 0 { 0.0 } else { done as f64 / seconds };
                total.add(queue, rate);
                by_queue.entry(&queue.name).or_default().add(queue, rate);
            }
        }
        let mut queues: Vec<_> =
            by_queue.into_iter().map(|(name, work)| QueueLine { name: name.into(), work }).collect();
        queues.sort_by_key(|QueueLine { work, .. }| {
            Reverse((work.waiting, work.failing, work.reconciles_per_second.ceil() as u64, work.running))
        });

        let mut moves = BTreeMap::<_, usize>::new();
        for shard in status.shards.iter().filter(|shard| matches!(shard.state.as_str(), "Moving" | "Waiting")) {
            *moves.entry((shard.state.clone(), shard.worker.clone(), shard.moving_to.clone())).or_default() += 1;
        }
        let worker = |it: &v1::WorkerStatus| WorkerLine {
            name: it.name.clone(),
            state: it.state.clone(),
            shards: it.shards,
            objects: it.objects,
            load: it.load,
            work: by_worker.get(it.name.as_str()).copied(),
        };
        Self {
            headline: headline(fleet, status),
            workers: status.workers.iter().map(worker).collect(),
            queues,
            moves: moves.into_iter().map(|((state, from, to), shards)| MoveLine { state, from, to, shards }).collect(),
            slots: status.shards.iter().take(Slot::COUNT).cloned().collect(),
        }
    }

    fn colour(&self, worker: &str) -> Style {
        let place = self.workers.iter().position(|it| it.name == worker);
        place.map_or(Style::new(), |place| COLOURS[place % COLOURS.len()].on_default())
    }

    fn worker_table(&self) -> String {
        let headings = ["WORKER", "STATE", "SHARDS", "OBJECTS", "LOAD"].into_iter().chain(Work::COLUMNS);
        let headings: Vec<_> = headings.map(|it| Cell::new(it, Style::new().bold())).collect();
        let lines = self.workers.iter().map(|WorkerLine { name, state, shards, objects, load, work }| {
            let counts = [shards.to_string(), objects.to_string(), load.to_string()];
            let counts = counts.into_iter().chain(work.map(Work::cells).unwrap_or_default()).map(Cell::from);
            [Cell::new(name, self.colour(name)), Cell::new(state, style_of(state))].into_iter().chain(counts).collect()
        });
        table(std::iter::once(headings).chain(lines))
    }

    fn heat_map(&self) -> String {
        let heaviest = self.slots.iter().map(|slot| slot.load).max().unwrap_or(0);
        let lightest = self.slots.iter().map(|slot| slot.load).min().unwrap_or(0);
        let cell = |slot: &v1::ShardStatus| {
            let (style, glyph) = match slot.state.as_str() {
                "Serving" | "Granted" => (self.colour(&slot.worker), shade(slot.load - lightest, heaviest - lightest)),
                "Moving" => (self.colour(&slot.worker), MOVING),
                _ => (AnsiColor::Red.on_default(), UNSERVED),
            };
            format!("{style}{glyph}{style:#}")
        };
        let lines = self.slots.chunks(SLOTS_IN_A_ROW).enumerate().map(|(row, slots)| {
            format!("\n{:>3} {}", row * SLOTS_IN_A_ROW, slots.iter().map(cell).collect::<String>())
        });
        let (bold, shades) = (Style::new().bold(), String::from_iter(SHADES));
        let legend = format!("load {lightest} {shades} {heaviest}   {MOVING} moving   {UNSERVED} no owner");
        format!("{bold}SLOTS{bold:#}   {legend}{}", lines.collect::<String>())
    }
}

fn headline(fleet: &str, status: &v1::FleetStatus) -> String {
    let view = StatusView::new(fleet.into(), status.clone());
    let (summary, mut facts) = (view.summary(), vec![format!("led by {}", status.leader)]);
    facts.extend((!view.stands_by()).then(|| format!("{} unserved", counted(status.unserved as usize, "shard"))));
    facts.extend((!status.paused.is_empty()).then(|| format!("paused: {}", status.paused.join(" "))));
    facts.extend(
        status
            .reshaping
            .iter()
            .map(|it| format!("{} {} ({})", if it.split { "splitting" } else { "merging" }, it.namespace, it.step)),
    );
    let style = style_of(summary);
    format!("Fleet {fleet}: {style}{summary}{style:#}, {}", printable(&facts.join(", ")))
}

fn shade(load: u64, heaviest: u64) -> char {
    if load == 0 {
        return SHADES[0];
    }
    let steps = SHADES.len() - 1;
    let share = (load as f64).ln_1p() / (heaviest as f64).ln_1p();
    SHADES[((share * steps as f64).ceil() as usize).clamp(1, steps)]
}

impl Show for Frame {
    fn show(&self, wide: bool) -> String {
        let busy = self.queues.iter().take_while(|queue| queue.work != Work::default()).count();
        let queues = match &self.queues[..if wide { self.queues.len() } else { busy.min(MAX_QUEUES) }] {
            [] => "No queue has work.".to_owned(),
            queues => {
                let cells = |queue: &QueueLine| [queue.name.clone()].into_iter().chain(queue.work.cells()).collect();
                headed(&[&["QUEUE"][..], &Work::COLUMNS].concat(), queues.iter().map(cells))
            }
        };
        let moves = if self.moves.is_empty() { "No shard is moving.".to_owned() } else { rows(&self.moves, wide) };
        [self.headline.clone(), self.worker_table(), self.heat_map(), moves, queues].join("\n\n")
    }
}

impl Row for MoveLine {
    const COLUMNS: &[Column<Self>] = &[
        ("SHARDS", |it| it.shards.to_string()),
        ("STATE", |it| it.state.clone()),
        ("FROM", |it| it.from.clone()),
        ("TO", |it| it.to.clone()),
    ];
}

#[test]
fn a_frame_shows_rates_heat_and_moves() {
    let slot = |state: &str, load, to: &str| v1::ShardStatus {
        state: state.into(),
        worker: "a".into(),
        moving_to: to.into(),
        load,
        ..Default::default()
    };
    let mut shards = [0, 1, 10, 100, 1000].map(|load| slot("Serving", load, "")).to_vec();
    shards.extend([slot("Moving", 0, "b\u{1b}"), slot("Moving", 0, "b\u{1b}"), slot("Unassigned", 0, "")]);
    let worker = v1::WorkerStatus { name: "a".into(), state: "Active".into(), ..Default::default() };
    let (status, start) = (v1::FleetStatus { shards, workers: vec![worker], ..Default::default() }, Instant::now());
    let sample = |reconciles, seconds| {
        let busy = v1::Queue { name: "job".into(), waiting: 7, reconciles, ..Default::default() };
        let queues = vec![v1::Queue { name: "idle".into(), ..Default::default() }, busy];
        let at = start + std::time::Duration::from_secs(seconds);
        Sample { status: status.clone(), workers: vec![v1::WorkerQueues { name: "a".into(), queues, usage: None }], at }
    };

    let picture = Frame::new("shoal", &sample(15, 2), &sample(10, 0)).show(false);
    let picture = anstream::adapter::strip_str(&picture).to_string();
    let lines: Vec<_> = picture.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for line in ["a Active 0 0 0 7 0 0 2.5", "0 ·░▒▓█>>!", "2 Moving a b\\u{1b}", "job 7 0 0 2.5"] {
        assert!(lines.iter().any(|it| it == line), "no {line:?} in:\n{picture}");
    }
    assert!(!picture.contains("idle"));
}
