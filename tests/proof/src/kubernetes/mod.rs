//! Three nodes that run the real planner for Kubernetes, on made-up programs and a made-up etcd.

mod node;
pub mod simulation;

use std::time::Duration;

pub use node::{Flaw, Node, setup, with_flaw};

use crate::{
    model::{
        Moment, Revision,
        kubernetes::{Board, Program, Read, Setup},
    },
    plan::kubernetes::Step,
    world::Broken,
};

pub const SOAK: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_secs(1);
/// A planner that has more to do in one tick goes round in circles.
const MAX_STEPS: usize = 16;

pub struct World {
    pub now: Moment,
    pub nodes: [Node; 3],
    pub board: Board,
    revision: Revision,
    pub etcd_serves: bool,
    /// As under the NOSPACE alarm.
    pub refuses_writes: bool,
    /// Each setup that went on trial, with its node.
    pub trials: Vec<(usize, Setup)>,
    /// The most API servers that were down at once.
    pub most_down: usize,
}

impl World {
    /// Every node serves on this setup, and has for some time.
    pub fn serving(setup: &Setup) -> World {
        let mut world = World {
            now: Moment::default(),
            nodes: [1, 2, 3].map(|number| Node::new(number, setup)),
            board: Board::default(),
            revision: Revision(0),
            etcd_serves: true,
            refuses_writes: false,
            trials: Vec::new(),
            most_down: 0,
        };
        world.wait(60);
        world.most_down = 0;
        world
    }

    pub fn ask_all_for(&mut self, setup: &Setup) {
        for node in &mut self.nodes {
            node.wanted = setup.clone();
        }
    }

    pub fn all_serve(&self, setup: &Setup) -> bool {
        self.nodes.iter().all(|node| node.serves(setup, self.now))
    }

    #[track_caller]
    pub fn wait(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.tick().unwrap();
        }
    }

    pub fn tick(&mut self) -> Result<(), Broken> {
        self.now = self.now + TICK;
        for index in 0..self.nodes.len() {
            self.nodes[index].run_programs(self.now, self.etcd_serves);
            self.run_agent(index)?;
        }
        let is_down = |node: &&Node| !node.is_ready(Program::ApiServer, self.now);
        let down = self.nodes.iter().filter(is_down).count();
        self.most_down = self.most_down.max(down);
        Ok(())
    }

    fn run_agent(&mut self, index: usize) -> Result<(), Broken> {
        for _ in 0..MAX_STEPS {
            let read = self.etcd_serves.then(|| Read {
                board: self.board.clone(),
                revision: self.revision,
            });
            let node = &mut self.nodes[index];
            match node.plan(self.now, self.etcd_serves, read) {
                None => return Ok(()),
                Some(Step::Store(stored)) => {
                    let is_new = stored.kept.is_some() && stored.trying != node.stored.trying;
                    if is_new && let Some(trying) = &stored.trying {
                        self.trials.push((index, trying.clone()));
                    }
                    node.stored = *stored;
                }
                Some(Step::Start(program, launch)) => node.start(program, launch, self.now),
                Some(Step::Stop(program)) => node.stop(program),
                Some(Step::Post(..)) if self.refuses_writes => return Ok(()),
                Some(Step::Post(board, revision)) => {
                    assert_eq!(revision, self.revision);
                    self.board = board;
                    self.revision.0 += 1;
                }
            }
        }
        Err("the planner never comes to rest")
    }
}
