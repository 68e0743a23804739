//! Single cases for the planner, each of which reads as a story. The simulator and the model checks
//! cover the rest.

mod alarms;
mod doubt;
mod healing;
mod kubernetes;
mod listings;
mod partition;
mod pauses;
mod review;
mod trials;
mod trust;
mod versions;
