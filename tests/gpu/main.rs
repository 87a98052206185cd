//! Device buffers, on a GPU or on the double.

mod kernels;

fn main() {
    for outcome in allhands::spawn(2, |comm| {
        assert_eq!(allhands::gpu::ranks_sharing(&comm)?, 2);
        kernels::kernels(&comm)
    })
    .unwrap()
    {
        outcome.unwrap();
    }
}
