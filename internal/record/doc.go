package record

// This file gives the bytes of each value. docs/internals/storage-format.md says what each record is
// for, how long it is kept, and how its key is made.
//
// # Values
//
// A value starts with the version byte 01 and a tag. Numbers are big-endian, and the sizes in brackets are in bytes.
//
//	Tag   Record         What follows the tag
//	C     a claim        nonce (16), horizon (6), fingerprint (0, 16 or 32)
//	R     a result       nonce (16), size of the fingerprint (1), fingerprint, result
//	F     a final error  nonce (16), size of the fingerprint (1), fingerprint, failure
//	r, f  those, sealed  as R and F, with the result or the failure encrypted by package seal
//	D     done           nonce (16), size of the fingerprint (1), fingerprint
//	X     cut short      as D
//	J     a journal      nonce (16), its holder's writes so far (8), size of the fingerprint (1), fingerprint, steps
//	T     a task         see below
//	I     a new token    nothing
//	U     a used token   nonce (16)
//	S     a state        steps so far (8), ids of the last 32 or fewer (8 each, the latest first), state
//	E     a blank state  nothing
//	M     a mark         nonce (16), the step's retention in milliseconds (8)
//
// # Fields
//
// The nonce is random for each call. It tells a caller that a record is its own, also after a lost reply.
//
// The horizon is the time until which a claim is good, in milliseconds since its holder first asked. Only the
// holder reads it. It also serves as the claim's generation: each renewal raises it, so a renewal that
// was delayed finds another value, and cannot shorten the lease.
//
// The fingerprint is the first 16 bytes of the SHA-256 of the caller's bytes. Under HTTP and gRPC, the same hash of
// the host's name follows, if there is a name. The name is hashed in lower case, without its port or a final dot.
// Before the hash of a host, an empty fingerprint is written as 16 zeros. A fingerprint without a host matches at any host.
//
// The result is the codec's output, or the []byte itself.
//
// A failure is the size of the code (1), the code, the size of the message (2), the message, and an adapter's detail, if any.
//
// A step is a tag, the size of its name (1), the name, the size of its content (4) and the content. The content is
// a result for R and a failure for F, and r and f have those sealed. It is empty for D, and for B, which means begun.
//
// A mark says that its store has taken part in a step of a Transition during a move. If that step's state then stands
// only in the other store, that state is outdated.
//
// # Tasks
//
// These fields follow the tag T. The type [Task] says what each means.
//
//	nonce (16)
//	writes so far (8)
//	id (16)
//	twin (1)              1 if the other store of a move had a copy
//	seed (32)
//	start (8)             in Unix milliseconds
//	retention (6)         in milliseconds
//	attempts (4)
//	unended attempts (4)
//	next attempt (8)      in Unix milliseconds
//	size of the name (1), and the name
//	request, last error and outcome
//	steps
//
// The request, the last error and the outcome are each a tag, a size (4) and a content. The tag is 0 if there is
// none, and N for a cancellation.
//
// The content of a request starts with a byte that is 1 if a zero in the input's JSON stands for something, as it does
// for a pointer to false. The size of the key (4), the key and the input follow.
