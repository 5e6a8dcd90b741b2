package seal

// # The stored format
//
// A sealed content is a salt of 16 bytes, a nonce of 12 bytes, and the output of AES-256-GCM.
//
// The cipher's key is HKDF-SHA-256 of the user's key, with that salt and the info "dedup result". If the user has
// given no key, HTTP and gRPC use one of their own in its place. That is HKDF-Extract of the call's key, with
// the salt "dedup own key".
//
// The associated data is the sealed tag, the stored key of the record or journal, a zero byte, and the step's name
// if it is a step. For a task's request, "#request" follows the stored key, and for its last error "#error".
