//! A queue pair between every two ranks.

use metaroce_verbs::{Access, Context, Endpoint, Mtu, Qp};

use super::Rank;
use super::links::{Link, Links, Queues};
use crate::setup::{self, Meeting, Terms};
use crate::{Communicator, Fault, Options, Result};

type Failure = Box<dyn std::error::Error>;

/// One rank's device, and the links of each communicator by peer.
struct Mesh {
    context: Context,
    communicators: Vec<(Queues, Vec<Option<Link>>)>,
}

/// Three exchanges: endpoints, MTUs, and that all are ready. Each passes on any rank's failure.
pub(crate) fn connect(
    meeting: &Meeting,
    rank: usize,
    terms: Terms,
    options: &Options,
) -> Result<Vec<Communicator>> {
    let blame = |failure: Failure| Fault::setup(rank, failure);
    let mesh = Mesh::open(meeting, rank, terms, options).map_err(blame);
    let ours = mesh.as_ref().map_err(Fault::clone);
    let ours = ours.and_then(|mesh| mesh.each(|_, qp| Ok(qp.endpoint().to_bytes())).map_err(blame));
    let (endpoints, mesh) = (meeting.exchange(ours)?, mesh?);
    let endpoint = |peer: usize| Endpoint::from_bytes(&endpoints[peer]);

    let our_mtus = mesh.each(|peer, _| {
        let pairs = mesh.context.port_pairs(&endpoint(peer)?, &options.wiring)?;
        Ok(mesh.context.path_mtu(&pairs)?.bytes())
    });
    let our_mtus = our_mtus.map_err(blame);
    let (their_mtus, our_mtus) = (meeting.exchange(our_mtus.clone())?, our_mtus?);

    let ready = mesh.each(|peer, qp| {
        let agreed = our_mtus[peer].min(their_mtus[peer]);
        let mtu = Mtu::from_bytes(agreed).ok_or("no common MTU")?;
        qp.modify_to_init(Access::empty())?;
        qp.modify_to_rtr(qp.rtr_attr(&endpoint(peer)?, &options.wiring, mtu)?)?;
        Ok(qp.modify_to_rts(qp.rts_attr())?)
    });
    meeting.exchange(ready.map_err(blame))?;

    let Mesh { context, communicators } = mesh;
    let communicator = |(queues, links)| {
        let links = Links::new(queues, links, terms.tuning);
        let place = (rank, terms.size);
        Communicator::of_version_1(
            place,
            Rank::new(rank, links, terms.tuning),
            &context,
            options.timeout,
        )
    };
    Ok(communicators.into_iter().map(communicator).collect())
}

impl Mesh {
    fn open(
        meeting: &Meeting,
        rank: usize,
        terms: Terms,
        options: &Options,
    ) -> Result<Self, Failure> {
        let context = setup::open(options, meeting.address)?;
        let pd = context.alloc_pd();
        let mut communicators: Vec<(_, Vec<Option<Link>>)> = Vec::new();
        for index in 0..terms.communicators {
            let queues = Queues::new(&pd, terms.size)?;
            let link = |peer: usize| {
                let first = communicators.first().and_then(|(_, links)| links[peer].as_ref());
                (peer != rank).then(|| queues.link(&pd, index as u8, first)).transpose()
            };
            let links = (0..terms.size).map(link).collect::<Result<_, _>>()?;
            communicators.push((queues, links));
        }
        Ok(Self { context, communicators })
    }

    /// A value for each rank from the queue pair to it, and a blank for ourselves.
    fn each<T: Default>(
        &self,
        value: impl Fn(usize, &Qp) -> Result<T, Failure>,
    ) -> Result<Vec<T>, Failure> {
        let links = self.communicators[0].1.iter().enumerate();
        links
            .map(|(peer, link)| {
                link.as_ref().map_or(Ok(T::default()), |link| value(peer, &link.data))
            })
            .collect()
    }
}
