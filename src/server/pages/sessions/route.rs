//! A picture of a pipeline's stages, from the top down, and of the route that a run has taken.

use maud::{Markup, html};

use crate::model::event::StageState;
use crate::model::pipeline_trace::{PipelineTrace, StageProgress, TraceEdge};
use crate::model::text;
use crate::server::pages::components::Tone;

const ROW: usize = 44;
/// Where the stages stand. To their left is room for the arcs.
const SPINE: usize = 44;
const RADIUS: usize = 8;

pub fn render_svg(route: &PipelineTrace, is_running: bool) -> Markup {
    let name = |at: usize| route.stages.get(at).map_or("", |stop| &stop.name);
    let moves = route.transitions.iter().map(|TraceEdge { from, to, count: times }| {
        format!("{} to {}, {}", name(*from), name(*to), text::plural(*times as usize, "time"))
    });
    let stops =
        route.stages.iter().map(|stop| format!("{}: {}", stop.name, verdict(stop, is_running).1));
    html! {
        svg.route viewBox={ "0 0 272 " (ROW * route.stages.len()) } role="img" aria-label=(
            Vec::from_iter(stops.chain(moves)).join(". ")
        ) {
            marker #arrow viewBox="0 0 6 6" refX="5" refY="3" markerWidth="4" markerHeight="4" orient="auto" {
                path d="M0 0 6 3 0 6z" {}
            }
            path.untaken d={ "M" (SPINE) " " (y(0)) "V" (y(route.stages.len().saturating_sub(1))) } {}
            @for taken in &route.transitions { (arrow(taken)) }
            @for (at, stop) in route.stages.iter().enumerate() {
                @let (tone, words) = verdict(stop, is_running);
                g class=(tone.css_class()) {
                    circle cx=(SPINE) cy=(y(at)) r=(RADIUS) {}
                    text x=(SPINE + 20) y=(y(at) - 2) { (text::truncate(&stop.name, 26)) }
                    text.small x=(SPINE + 20) y=(y(at) + 13) { (words) }
                }
            }
        }
    }
}

/// Straight down to the next stage, and else an arc that is the wider the further it goes.
fn arrow(&TraceEdge { from, to, count: times }: &TraceEdge) -> Markup {
    let (side, bulge) = (SPINE - RADIUS - 2, (from.abs_diff(to) * 6 + 14).min(SPINE - RADIUS - 2));
    html! {
        @if to == from + 1 {
            path.taken d={ "M" (SPINE) " " (y(from) + RADIUS) "V" (y(to) - RADIUS - 2) } {}
        } @else {
            path.taken.back[to < from] d={
                "M" (side) " " (y(from)) "C" (side - bulge) " " (y(from)) " " (side - bulge) " " (y(to)) " " (side) " " (y(to))
            } {
                title { (text::plural(times as usize, "time")) }
            }
        }
    }
}

fn verdict(stop: &StageProgress, is_running: bool) -> (Tone, String) {
    let (tone, word) = match stop.state {
        None => (Tone::Plain, if is_running { "to come" } else { "not reached" }),
        Some(StageState::Running) if is_running => (Tone::Busy, "running"),
        Some(StageState::Running) => (Tone::Bad, "cut short"),
        Some(StageState::Passed) => (Tone::Good, "passed"),
        Some(StageState::Failed) => (Tone::Bad, "did not pass"),
    };
    (
        tone,
        if stop.attempts > 1 {
            format!("{word} · {} attempts", stop.attempts)
        } else {
            word.to_owned()
        },
    )
}

fn y(at: usize) -> usize {
    ROW * at + ROW / 2
}
