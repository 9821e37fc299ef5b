//! Making, moving and destroying ids and channels, and the options of ids.

use std::ffi::{c_int, c_void};

use nix::errno::Errno;

use super::abi::*;
use super::errno::Result;
use super::id::{Id, Phase};
use super::key::{ChannelKey, IdKey};
use super::manager::Manager;
use super::service;

/// `channel`, or a new one if it is null.
fn channel_or_new(manager: &mut Manager, channel: *mut rdma_event_channel) -> Result<ChannelKey> {
    match ChannelKey::of(channel) {
        _ if channel.is_null() => manager.create_channel(),
        known if manager.channels.contains_key(&known) => Ok(known),
        _ => Err(Errno::EINVAL),
    }
}

/// The ids of the requests to `id` that have not been fetched, and then `id` itself. They are moved
/// or destroyed together.
fn with_pending_requests(manager: &Manager, id: IdKey) -> Vec<IdKey> {
    let requests = manager.channel_of(id).into_iter().flat_map(|queue| queue.requests_to(id));
    requests.chain([id]).collect()
}

fn remove(manager: &mut Manager, key: IdKey) -> Result {
    for key in with_pending_requests(manager, key) {
        manager.channel_of(key).map(|channel| channel.withdraw(key));
        let mut id = manager.ids.remove(&key).ok_or(Errno::EINVAL)?;
        if let Some(session) = id.session {
            manager.links.abandon(session);
        }
        if let Some(sockets) = id.sockets.take() {
            manager.disown(sockets);
        }
        if id.synchronous {
            manager.channels.remove(&id.channel);
        }
    }
    Ok(())
}

/// Moves an id and its news to `channel`, or makes it synchronous if that is null.
pub(super) fn move_to(
    manager: &mut Manager,
    key: IdKey,
    channel: *mut rdma_event_channel,
) -> Result {
    let Id { channel: old, synchronous: was_synchronous, .. } = *manager.id(key)?;
    if ChannelKey::of(channel) == old || was_synchronous && channel.is_null() {
        return Ok(());
    }
    let new = channel_or_new(manager, channel)?;
    for key in with_pending_requests(manager, key) {
        let news = manager.channel_of(key).map(|channel| channel.withdraw(key));
        let id = manager.id(key)?;
        (id.channel, id.public().id.channel) = (new, new.as_ptr());
        news.into_iter().flatten().for_each(|news| manager.post(key, news));
    }
    manager.id(key)?.synchronous = channel.is_null();
    if was_synchronous {
        manager.channels.remove(&old);
    }
    Ok(())
}

pub(super) fn create(
    channel: *mut rdma_event_channel,
    context: *mut c_void,
    port_space: c_int,
) -> Result<*mut rdma_cm_id> {
    match port_space {
        RDMA_PS_TCP | RDMA_PS_UDP => {}
        RDMA_PS_IB | RDMA_PS_IPOIB => return Err(Errno::EOPNOTSUPP),
        _ => return Err(Errno::EINVAL),
    }
    service::with(|manager| {
        let queue = channel_or_new(manager, channel)?;
        let id = manager.create_id(queue, port_space == RDMA_PS_UDP);
        (id.synchronous, id.public().id.context) = (channel.is_null(), context);
        Ok(id.key.as_ptr())
    })
}

pub(super) fn destroy(id: IdKey) -> Result {
    service::with(|manager| manager.release(id))?;
    service::when_acknowledged(id, |manager| remove(manager, id))
}

pub(super) fn migrate(id: IdKey, channel: *mut rdma_event_channel) -> Result {
    service::with(|manager| manager.release(id))?;
    service::when_acknowledged(id, |manager| move_to(manager, id, channel))
}

pub(super) fn set_option(id: IdKey, level: c_int, name: c_int, value: &[u8]) -> Result {
    use super::abi::{RDMA_OPTION_IB as IB, RDMA_OPTION_ID as ID};
    service::with(|manager| {
        let id = manager.id(id)?;
        match (level, name, value) {
            (ID, RDMA_OPTION_ID_TOS, &[tos]) => id.options.tos = tos,
            // Nothing to do: a UDP port has no TIME_WAIT.
            (ID, RDMA_OPTION_ID_REUSEADDR, [_, _, _, _]) => {}
            (ID, RDMA_OPTION_ID_AFONLY, [_, _, _, _]) => {
                id.require(Phase::Idle)?.options.v6_only = value != [0; 4]
            }
            (ID, RDMA_OPTION_ID_ACK_TIMEOUT, &[timeout @ ..32]) => {
                id.options.ack_timeout = Some(timeout)
            }
            (ID, RDMA_OPTION_ID_TOS..=RDMA_OPTION_ID_ACK_TIMEOUT, _) => return Err(Errno::EINVAL),
            (IB, ..) => return Err(Errno::EOPNOTSUPP),
            _ => return Err(Errno::ENOSYS),
        }
        Ok(())
    })
}

pub(super) fn create_channel() -> Result<*mut rdma_event_channel> {
    service::with(Manager::create_channel).map(ChannelKey::as_ptr)
}

/// Programs such as rping destroy a channel under a thread that waits on it, and count on that
/// thread to sleep until they exit. So a channel really goes only when the next one is destroyed.
pub(super) fn destroy_channel(channel: *mut rdma_event_channel) -> Result {
    let channel = ChannelKey::of(channel);
    service::with(|manager| {
        if !manager.channels.contains_key(&channel) || manager.retired == Some(channel) {
            return Err(Errno::EINVAL);
        }
        manager.retired.replace(channel).map(|older| manager.channels.remove(&older));
        Ok(())
    })
}
