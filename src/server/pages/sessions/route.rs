//! Draws an SVG diagram of a pipeline's stages, from top to bottom, and of the route that a run has
//! taken through them. All lengths are in SVG user units.

use maud::{Markup, html};

use crate::model::event::StageState;
use crate::model::pipeline_trace::{PipelineTrace, StageProgress, TraceEdge};
use crate::model::text;
use crate::server::pages::components::Tone;

const DIAGRAM_WIDTH: usize = 272;
/// The height of the row that each stage takes up.
const ROW_HEIGHT: usize = 44;
/// The x coordinate of the centre of each stage's circle. The space to its left is for the arcs.
const CIRCLE_X: usize = 44;
const CIRCLE_RADIUS: usize = 8;
/// The x coordinate at which a stage's name and status begin.
const LABEL_X: usize = CIRCLE_X + 20;
/// The distance by which the baseline of a stage's name is above the centre of its circle.
const NAME_OFFSET_Y: usize = 2;
/// The distance by which the baseline of a stage's status is below the centre of its circle.
const STATUS_OFFSET_Y: usize = 13;
/// The length to which a stage's name is shortened.
const MAX_NAME_CHARS: usize = 26;
/// The gap between an arrow's tip and the circle that it points at.
const ARROW_GAP: usize = 2;
/// The x coordinate at which every arc starts and ends, just left of the circles.
const ARC_X: usize = CIRCLE_X - CIRCLE_RADIUS - ARROW_GAP;
/// The width of an arc from a stage to itself.
const MIN_ARC_WIDTH: usize = 14;
/// The width that an arc gains for each row that it spans.
const ARC_WIDTH_PER_ROW: usize = 6;

/// Renders the diagram for a run. `is_running` is whether the run is still in progress.
pub fn render_svg(trace: &PipelineTrace, is_running: bool) -> Markup {
    let height = ROW_HEIGHT * trace.stages.len();
    let first_stage_y = stage_y(0);
    let last_stage_y = stage_y(trace.stages.len().saturating_sub(1));
    html! {
        svg.route viewBox={ "0 0 " (DIAGRAM_WIDTH) " " (height) } role="img"
            aria-label=(describe_trace(trace, is_running))
        {
            marker #arrow viewBox="0 0 6 6" refX="5" refY="3" markerWidth="4" markerHeight="4"
                orient="auto"
            {
                path d="M0 0 6 3 0 6z" {}
            }
            path.untaken d={ "M" (CIRCLE_X) " " (first_stage_y) "V" (last_stage_y) } {}
            @for transition in &trace.transitions { (render_arrow(transition)) }
            @for (index, stage) in trace.stages.iter().enumerate() {
                (render_stage(stage, stage_y(index), is_running))
            }
        }
    }
}

/// Describes the stages and transitions in words, for screen readers.
fn describe_trace(trace: &PipelineTrace, is_running: bool) -> String {
    let stage_name = |index: usize| trace.stages.get(index).map_or("", |stage| &stage.name);
    let mut sentences = Vec::new();
    for stage in &trace.stages {
        let (_, status) = stage_status(stage, is_running);
        sentences.push(format!("{}: {status}", stage.name));
    }
    for transition in &trace.transitions {
        let from = stage_name(transition.from);
        let to = stage_name(transition.to);
        let times = text::plural(transition.count as usize, "time");
        sentences.push(format!("{from} to {to}, {times}"));
    }
    sentences.join(". ")
}

/// Renders a stage's circle, name and status, with the circle's centre at the height `y`.
fn render_stage(stage: &StageProgress, y: usize, is_running: bool) -> Markup {
    let (tone, status) = stage_status(stage, is_running);
    let name = text::truncate(&stage.name, MAX_NAME_CHARS);
    html! {
        g class=(tone.css_class()) {
            circle cx=(CIRCLE_X) cy=(y) r=(CIRCLE_RADIUS) {}
            text x=(LABEL_X) y=(y - NAME_OFFSET_Y) { (name) }
            text.small x=(LABEL_X) y=(y + STATUS_OFFSET_Y) { (status) }
        }
    }
}

/// Renders a transition. A transition to the next stage is a straight arrow down. Any other is an
/// arc on the left, which is wider the more rows it spans.
fn render_arrow(transition: &TraceEdge) -> Markup {
    let &TraceEdge { from, to, count } = transition;
    let from_y = stage_y(from);
    let to_y = stage_y(to);
    if to == from + 1 {
        let start_y = from_y + CIRCLE_RADIUS;
        let end_y = to_y - CIRCLE_RADIUS - ARROW_GAP;
        return html! { path.taken d={ "M" (CIRCLE_X) " " (start_y) "V" (end_y) } {} };
    }

    // The arc is a Bézier curve, whose control points stop at the diagram's left edge.
    let arc_width = MIN_ARC_WIDTH + from.abs_diff(to) * ARC_WIDTH_PER_ROW;
    let control_x = ARC_X.saturating_sub(arc_width);
    let curve = format!("M{ARC_X} {from_y}C{control_x} {from_y} {control_x} {to_y} {ARC_X} {to_y}");
    html! {
        path.taken.back[to < from] d=(curve) {
            title { (text::plural(count as usize, "time")) }
        }
    }
}

/// Returns the colour and the text of a stage's status, such as `passed · 2 attempts`.
fn stage_status(stage: &StageProgress, is_running: bool) -> (Tone, String) {
    let (tone, label) = match stage.state {
        None if is_running => (Tone::Plain, "to come"),
        None => (Tone::Plain, "not reached"),
        Some(StageState::Running) if is_running => (Tone::Busy, "running"),
        Some(StageState::Running) => (Tone::Bad, "cut short"),
        Some(StageState::Passed) => (Tone::Good, "passed"),
        Some(StageState::Unresolved) => (Tone::Warning, "not approved"),
        Some(StageState::Failed) => (Tone::Bad, "did not pass"),
    };
    if stage.attempts > 1 {
        return (tone, format!("{label} · {} attempts", stage.attempts));
    }
    (tone, label.to_owned())
}

/// Returns the y coordinate of the centre of the stage at `index`.
fn stage_y(index: usize) -> usize {
    ROW_HEIGHT * index + ROW_HEIGHT / 2
}
