//! What can be slow inside an operation, and which sites each fault would slow down.

use super::sites::{Link, Site, Stage};
use crate::model::{CommId, Rank};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Channel {
    pub comm: CommId,
    pub number: u32,
}

/// Where the sites can't tell two faults apart, the one that comes first here is named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Fault {
    Link(Link),
    Proxy(Rank),
    /// Its kernels copy slowly.
    Rank(Rank),
    /// To more than one peer.
    Sender(Rank),
    /// From more than one peer, or after the data has come.
    Receiver(Rank),
    /// Its transfers in both directions.
    Adapter(Rank),
    ChannelOfLink(Link, Channel),
    ChannelOfRank(Rank, Channel),
    Channel(Channel),
    Late(Rank),
}

impl Fault {
    pub fn cause(self) -> &'static str {
        match self {
            Fault::Link(_) => "slow link",
            Fault::Proxy(_) => "slow proxy",
            Fault::Rank(_) => "slow rank",
            Fault::Sender(_) => "slow sender",
            Fault::Receiver(_) => "slow receiver",
            Fault::Adapter(_) => "slow adapter",
            Fault::ChannelOfLink(..) | Fault::ChannelOfRank(..) | Fault::Channel(_) => "slow channel",
            Fault::Late(_) => "late rank",
        }
    }

    pub fn link(self) -> Option<Link> {
        match self {
            Fault::Link(link) | Fault::ChannelOfLink(link, _) => Some(link),
            _ => None,
        }
    }

    /// For a link it is the sender.
    pub fn rank(self) -> Option<Rank> {
        match self {
            Fault::Link(link) | Fault::ChannelOfLink(link, _) => Some(link.from),
            Fault::Proxy(rank)
            | Fault::Rank(rank)
            | Fault::Sender(rank)
            | Fault::Receiver(rank)
            | Fault::Adapter(rank)
            | Fault::ChannelOfRank(rank, _)
            | Fault::Late(rank) => Some(rank),
            Fault::Channel(_) => None,
        }
    }

    pub fn channel(self) -> Option<Channel> {
        match self {
            Fault::ChannelOfLink(_, channel) | Fault::ChannelOfRank(_, channel) | Fault::Channel(channel) => {
                Some(channel)
            }
            _ => None,
        }
    }

    /// The faults that must slow a site down, if they show in its stage.
    pub fn all_at(site: &Site) -> Vec<Fault> {
        let rank = site.rank;
        let mut faults = Vec::new();
        let mut links = Vec::new();
        let mut ranks = vec![rank];
        match (site.shape.stage, site.link()) {
            (Stage::Proxy, _) if site.shape.is_follower => return faults,
            (Stage::Proxy, _) => return vec![Fault::Proxy(rank)],
            (Stage::Delivery, _) => faults.push(Fault::Receiver(rank)),
            (Stage::Copy, _) => {
                faults.push(Fault::Rank(rank));
                // A copy to or from the network touches no link.
                if site.shape.outgoing.peers > 0 && !site.shape.outgoing.is_remote {
                    faults.push(Fault::Sender(rank));
                    links.extend(site.to.map(|to| Link { from: rank, to }));
                }
                if site.shape.incoming.peers > 0 && !site.shape.incoming.is_remote {
                    faults.push(Fault::Receiver(rank));
                    links.extend(site.from.map(|from| Link { from, to: rank }));
                }
            }
            (_, Some(link @ Link { from, to })) => {
                faults.extend([Fault::Sender(from), Fault::Receiver(to), Fault::Adapter(from), Fault::Adapter(to)]);
                links.push(link);
                ranks = vec![from, to];
            }
            _ => return faults,
        }
        faults.extend(links.iter().copied().map(Fault::Link));
        if let Some(channel) = site.channel.map(|number| Channel { comm: site.comm, number }) {
            faults.extend(links.iter().map(|&link| Fault::ChannelOfLink(link, channel)));
            faults.extend(ranks.iter().map(|&rank| Fault::ChannelOfRank(rank, channel)));
            faults.push(Fault::Channel(channel));
        }
        faults
    }

    /// Whether the fault, which shows in `stage`, may slow this site down too.
    pub fn may_explain(self, stage: Stage, site: &Site) -> bool {
        if self.channel().is_some_and(|channel| channel.comm != site.comm || Some(channel.number) != site.channel) {
            return false;
        }
        let is_at = |rank| site.rank == rank || site.link().is_some_and(|link| link.from == rank || link.to == rank);
        let is_of_proxy = matches!(site.shape.stage, Stage::Proxy | Stage::Network | Stage::Delivery | Stage::Room);
        let is_of_kernel = !matches!(site.shape.stage, Stage::Proxy | Stage::Network | Stage::Arrival | Stage::Unknown);
        match (self, stage) {
            (Fault::Late(rank), _) => site.shape.stage == Stage::Arrival && site.rank == rank,
            (Fault::Proxy(rank), _) => is_of_proxy && is_at(rank),
            (Fault::Rank(rank) | Fault::ChannelOfRank(rank, _), Stage::Copy) => is_of_kernel && is_at(rank),
            (Fault::Channel(_), Stage::Copy) => is_of_kernel,
            _ if site.shape.stage == stage || site.shape.stage == Stage::Signal => Fault::all_at(site).contains(&self),
            _ => false,
        }
    }
}
