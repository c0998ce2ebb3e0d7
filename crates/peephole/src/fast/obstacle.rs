//! Why a call stays.

/// What keeps a helper's call from being replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[allow(missing_docs, reason = "each has its message")]
pub enum Obstacle {
    #[error("its size is not a constant")]
    VariableSize,
    #[error("it copies too much to gain")]
    TooLong,
    #[error("the object declares no GPL-compatible licence")]
    License,
    #[error("the object has no BTF")]
    NoBtf,
    #[error("the program's type is unknown, or has no such access")]
    ProgramType,
    #[error("the loader may lack CAP_PERFMON")]
    Privilege,
    #[error("the target takes no unaligned access")]
    Alignment,
    #[error("its buffer may lie anywhere in a stack, or hold an address")]
    Buffer,
    #[error("no register or stack word is free")]
    NoRoom,
    #[error("its flags ask for more than a copy")]
    Flags,
    #[error("a direct write would make the kernel unclone every packet")]
    Unclone,
    #[error("its sum is used unfolded, which differs between kernels")]
    Unfolded,
    #[error("it depends on checksum offload, which programs cannot see")]
    Offload,
    #[error("the map is no array of plain, typed values")]
    NoPlainArray,
    #[error("no other read is near it")]
    Alone,
    #[error("the function would grow too long, or a loader looks for its shape")]
    Shape,
    #[error("verifying would cost too much")]
    VerifierWork,
    #[error("a verifier would reject the program")]
    Rejection,
}
