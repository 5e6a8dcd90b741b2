package conformance

// The rest of this file is for those who write a store.
//
// # The usual mistakes
//
// The comment of backend.Store is the contract. Here are its rules, each with the usual way to break it.
//
//   - A write answers with the value that stands afterwards. The mistake is to answer "lost" to a command that was sent again.
//   - The check and the write are one step. The mistake is to replace an expired record by a read and then a write.
//   - Swap and Delete compare values. The mistake is to compare versions, which start again with a new key.
//   - An answer rests only on what is durable. The mistakes are to read a replica, and not to wait for one after a retry.
//   - A record never expires early. The mistakes are to round the TTL down, and to use the client's clock.
//   - A call that loses changes nothing. The mistake is to reset the winner's TTL.
//   - A fence rises across expiry. The mistake is to keep the counter in the record.
//   - An error is never an answer. The mistake is to report a failure as "no record".
