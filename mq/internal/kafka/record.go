// Package kafka has what the adapters for Kafka's clients share, so that a record has the same id and the
// same dead letter with each. It imports no client, since a user of one must not compile another.
package kafka

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"time"

	"github.com/dedup/dedup/mq"
)

// NoEpoch is Kafka's value for a leader epoch that is not known.
const NoEpoch = -1

// topicHeader tells from which topic a dead letter has come.
const topicHeader = "Dedup-Topic"

// Headers reads and makes a client's headers, which have the type H.
type Headers[H any] struct {
	IsNamed func(header H, name string) bool // in any case
	Value   func(H) []byte
	New     func(name string, value []byte) H
}

// ID returns the id that a record's producer gave it. The last such header counts, as with Kafka's own lastHeader.
func (h Headers[H]) ID(headers []H) string {
	for _, header := range slices.Backward(headers) {
		if h.IsNamed(header, mq.IDHeader) {
			return string(h.Value(header))
		}
	}
	return ""
}

// OfDeadLetter returns the headers for a record's dead letter, and then two smaller sets for a letter that
// the broker finds too large: one without the error, and one with only the record's own.
func (h Headers[H]) OfDeadLetter(own []H, topic string, failure mq.Failure) [][]H {
	withID := h.set(own, mq.IDHeader, failure.ID)
	withError := h.set(withID, mq.ErrorHeader, failure.Summary())
	return [][]H{h.set(withError, topicHeader, topic), h.set(withID, topicHeader, topic), slices.Clone(own)}
}

// set returns a copy of headers that ends with the only one of this name.
func (h Headers[H]) set(headers []H, name, value string) []H {
	others := slices.DeleteFunc(slices.Clone(headers), func(old H) bool { return h.IsNamed(old, name) })
	return append(others, h.New(name, []byte(value)))
}

// Digest tells a record from another that has had its offset. It is part of the stored format.
// Headers are left out, since a client's hooks may change them.
func Digest(leaderEpoch int32, timestamp time.Time, key, value []byte) string {
	hash := sha256.New()
	_, _ = fmt.Fprintf(hash, "%d,%d,%d,", leaderEpoch, timestamp.UnixMilli(), len(key))
	hash.Write(key)
	hash.Write(value)
	return hex.EncodeToString(hash.Sum(nil)[:16])
}

// Isolated gives each run of handle a copy of the record. A handler may change its
// record, as by producing it again, and a retry or a dead letter needs it as it came.
func Isolated[R any](handle func(context.Context, R) error, copyOf func(R) R) func(context.Context, R) error {
	if handle == nil {
		return nil
	}
	return func(ctx context.Context, record R) error { return handle(ctx, copyOf(record)) }
}

// IsolatedBatch is [Isolated] for a handler of many records.
func IsolatedBatch[R any](handle func(context.Context, []R) error, copyOf func(R) R) func(context.Context, []R) error {
	if handle == nil {
		return nil
	}
	return func(ctx context.Context, batch []R) error {
		for i, record := range batch {
			batch[i] = copyOf(record)
		}
		return handle(ctx, batch)
	}
}
