//! What a model is trained on, in RL, in SFT and as a reward model: tokens that follow a prompt.

/// The tokens after a prompt. Each is *trained* (the model wrote it, or should) or *observed* (a tool or a user did).
///
/// A completion is one trained span, a conversation is several, and a ranked text has none. Whatever is kept for
/// each token, such as its log-probability, its version or its advantage, is kept for the trained ones alone.
///
/// An episode is one trajectory however often its history was rewritten, so it has one reward and counts once. Each
/// rewriting starts a new *part*, which the model reads without the parts before it.
pub use stagger_proto::wire::Sample as Trajectory;
/// A prompt with the trajectories that follow it. A pass computes the prompt once for them all.
pub use stagger_proto::wire::batch::Entry as TrajectoryGroup;
