fn main() {
    rustnet_build::plugin("shm");
}
