//! The tables and keys of a scenario file. A key that is left out is `None` here, and `plan` gives
//! it its default.

use serde::Deserialize;
use toml::Spanned;

use super::values::{Share, Size, Span, Whole};
use crate::Design;

/// Ranges that depend on other keys are checked later.
type Index = Whole<0, { u32::MAX }>;
type Count = Whole<1, { u32::MAX }>;
type Gbps = Whole<1, 25_600>;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(super) struct Document {
    /// Checked first, by itself.
    #[serde(rename = "version")]
    _version: Option<Count>,
    #[serde(default)]
    pub transport: Protocol,
    pub qps: Option<Spanned<Whole<1, 256>>>,
    pub turn: Option<Spanned<Whole<1, 256>>>,
    pub seeds: Option<Whole<1, 64>>,
    pub duration: Option<Spanned<Span>>,
    pub topology: Spanned<Topology>,
    pub switch: Option<Spanned<Switch>>,
    #[serde(default)]
    pub traffic: Vec<Spanned<Traffic>>,
    pub collective: Option<Spanned<Collective>>,
    #[serde(default)]
    pub fault: Vec<Spanned<Fault>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Protocol {
    #[default]
    Metaroce,
    Rocev2,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [topology]")]
pub(super) struct Topology {
    #[serde(default)]
    pub design: Design,
    pub nodes: Count,
    pub gpus_per_node: Option<Count>,
    pub radix: Option<Count>,
    pub breakout: Option<Count>,
    pub planes: Option<Whole<1, 16>>,
    pub sites: Option<Whole<1, 2>>,
    pub gbps: Option<Gbps>,
    pub delay: Option<Span>,
    pub long_gbps: Option<Gbps>,
    pub long_delay: Option<Span>,
    pub domain_gbps: Option<Gbps>,
    pub domain_delay: Option<Span>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [switch]")]
pub(super) struct Switch {
    pub buffer: Option<Size>,
    pub mark_from: Option<Size>,
    pub mark_all: Option<Size>,
    pub mark_share: Option<Share>,
    #[serde(default)]
    pub pfc: bool,
    pub loss: Option<Share>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [[traffic]]")]
pub(super) struct Traffic {
    pub pattern: Pattern,
    pub from: Option<Index>,
    pub to: Option<Index>,
    pub senders: Option<Count>,
    pub size: Option<Size>,
    pub message: Option<Size>,
    #[serde(default)]
    pub start: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Pattern {
    Pair,
    Incast,
    Permutation,
    AllToAll,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [[fault]]")]
pub(super) struct Fault {
    pub at: Span,
    pub state: State,
    pub plane: Option<Index>,
    pub host: Option<Index>,
    pub switch: Option<Index>,
    pub loss: Option<Share>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum State {
    Down,
    Silent,
    Lossy,
    Up,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [collective]")]
pub(super) struct Collective {
    pub op: Op,
    pub size: Size,
    #[serde(default)]
    pub placement: Placement,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Op {
    AllReduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    AllToAll,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Placement {
    #[default]
    InOrder,
    Random,
}
