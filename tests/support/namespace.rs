//! A host made for one test.

/// A command prefix that gives a process a network and a sysfs of its own, set up by `script`.
/// `nic NAME [ADDRESS]...` adds an interface with a carrier.
pub fn namespace(script: &str) -> Vec<String> {
    let script = format!(
        r#"PATH=$PATH:/usr/sbin:/sbin
        mount -t sysfs sysfs /sys
        ip link set lo up
        running() {{ until ip link show "$1" | grep -q 'state UP'; do sleep 0.01; done; }}
        nic() {{
            name=$1 peer=$(printf %.15s "to-$1"); shift
            ip link add "$name" type veth peer name "$peer"
            ip link set "$name" addrgenmode none up
            ip link set "$peer" addrgenmode none up
            for address; do
                case $address in *:*) now=nodad;; *) now=;; esac
                ip address add "$address" dev "$name" $now
            done
            running "$name"
        }}
        {script}
        exec "$@""#
    );
    let words = ["unshare", "-rnm", "sh", "-ec", &script, "sh"];
    words.map(String::from).into()
}
