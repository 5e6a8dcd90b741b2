// Package task is the protocol of a task's record: how it is created, taken over and closed, in one store or in two.
// It knows nothing of a task's types, or of when an attempt is due. Package dedup has those.
//
// It does not make a step's effect happen once, and it cannot bring back a task that the store has lost.
//
// # States
//
//	           Do                  a result or a final error
//	absent ─────────▶ open ─────────────────────────────────▶ done ──────┐
//	   │               │ ↺ each attempt, step and failure                ├─▶ absent, after the retention
//	   └─── Cancel ────┴─── Cancel ─────────────────────────▶ cancelled ─┘
//
// An open record has the TTL backend.Forever, which also keeps it in its namespace's list. A record that is done or cancelled is "closed".
//
// # Invariants
//
//  1. A task is one record, and one write both closes it and takes it out of the list. So nothing of a finished task is left that could run.
//  2. A closed record never opens again. Each write names the value that it replaces, and no writer names a closed one.
//  3. The claim is only a lock, on a key of its own. Whoever changes an open record has read it, has then won or
//     confirmed the claim, and swaps what it read for a value with a new nonce. So a stale holder can neither take the
//     record from its successor nor write to it.
//  4. A step is in the record as begun before it runs (see package journal). With 3, a cancellation names each step that has run or still may.
//  5. Nobody is told that a task is accepted, done or cancelled before the record says so.
//
// The claim of a closed task means nothing, so it is released after its holder has answered. If that process exits
// first, the claim stays until it expires, which delays only the callers that were already waiting for it.
// With a retention no longer than the lease it could also delay the key's next task, so then it is released first.
//
// Start with record.go, which has all that one store needs. attempt.go has the writes of one attempt, find.go the
// reads of those who only look, and move.go the rules for two stores.
package task
