//! A real transfer, from a device to itself. No packet leaves the host.

use std::time::Duration;

use metaroce_verbs::{
    Access, Bytes, BytesMut, Context, DeviceConfig, Offloads, Plane, QpInitAttr, SendWr, Wiring,
};

use super::finding::Finding;

const SIZE: usize = 256 << 10;
const TIMEOUT: Duration = Duration::from_secs(5);
const CHECK: &str = "transfer";
const FIREWALL: &str = "allow UDP to ports 2766-2893 in the firewall";

/// Opens a device on `plane` and writes to it. If that works, says which offloads it used.
pub(super) fn run(plane: &Plane) -> (Finding, Option<Offloads>) {
    let written = Context::open(DeviceConfig::new(vec![plane.clone()]))
        .and_then(|context| Ok((write_to_itself(&context)?, context)));
    match written {
        Ok((true, context)) => {
            let found =
                format!("a device on {plane}, UDP port {}, reaches itself", context.udp_port());
            (Finding::ok(CHECK, found), context.offloads().first().copied())
        }
        Ok((false, _)) => {
            let found = format!("a write from {plane} to itself did not arrive");
            (Finding::error(CHECK, found, FIREWALL), None)
        }
        Err(error) => (Finding::from_error(CHECK, error, FIREWALL), None),
    }
}

/// Whether the bytes arrived, in time and unchanged.
fn write_to_itself(context: &Context) -> metaroce_verbs::Result<bool> {
    let (pd, cq) = (context.alloc_pd(), context.create_cq(1)?);
    let create = || pd.create_qp(&QpInitAttr::new(&cq, &cq));
    let (writer, target) = (create()?, create()?);
    let mtu = context.path_mtu(&context.port_pairs(&target.endpoint(), &Wiring::planes())?)?;
    writer.handshake(&target.endpoint(), mtu)?;
    target.handshake(&writer.endpoint(), mtu)?;

    let region = pd.reg_mr(BytesMut::zeroed(SIZE), Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
    let data: Bytes = (0..SIZE).map(|at| (at % 251) as u8).collect();
    writer.post_send(SendWr::write(0, data.clone(), region.remote()))?;
    let completed = cq.wait_timeout(TIMEOUT).is_some_and(|wc| wc.ok().is_ok());
    Ok(completed && region.dereg_mr().is_some_and(|arrived| arrived == data))
}
