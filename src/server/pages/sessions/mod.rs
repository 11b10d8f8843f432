//! The pages for sessions: the lists, the form that starts a session, and the live page that shows
//! its transcript and panels.

mod budget;
mod changes;
mod diff;
mod list;
mod live;
mod new;
mod new_run;
mod panels;
mod remove;
mod requests;
mod route;
mod run_actions;
mod run_options;
mod stream;
mod transcript;
mod tunnels;

pub use self::changes::{changes, merge};
pub use self::list::{count_waiting, list, list_pipelines, session_list};
pub use self::live::{control, show};
pub use self::new::{agent_field, agent_title, new_form, start};
pub use self::new_run::{new_run_form, start_run};
pub use self::remove::remove_selected;
pub use self::stream::stream;
pub use self::tunnels::{enter_tunnel, panel as tunnels_panel};
