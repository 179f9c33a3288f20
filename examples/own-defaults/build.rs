fn main() {
    rustnet_build::plugin("acme");
}
