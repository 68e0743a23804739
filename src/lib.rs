mod model;
mod plan;
