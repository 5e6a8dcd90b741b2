package mq

import (
	"context"
	"reflect"

	"github.com/dedup/dedup"
)

// A Deduper runs work once for each key. A [dedup.Guard] is one, and so is an inbox.
//
// A wrapper of your own, as for metrics, needs only Once, and each message then goes through that.
// It passes on what else its Guard or inbox can do by being a [BatchDeduper], a [Transactor] and a [Checker].
// With the method of [dedup.Guard.Observe], it also passes on the consumer's events; see Config.Observer.
type Deduper interface {
	Once(ctx context.Context, key string, fn func(context.Context) error, opts ...dedup.CallOption) (ran bool, err error)
}

// A BatchDeduper claims many keys in one call. Any other Deduper gets batches of one.
//
// A struct that embeds a BatchDeduper does not count as one. Go gives it the inner OnceBatch, which
// would bypass its own Once. So keep the inner value in a field with a name, and write both methods.
type BatchDeduper interface {
	Deduper
	OnceBatch(ctx context.Context, keys []string, fn func(context.Context, dedup.Batch) error, opts ...dedup.CallOption) (dedup.Batch, error)
}

// A Transactor says whether work that returns an error is undone, as it is in an inbox and is not
// under a Guard. A Deduper that does not say is taken to undo it.
//
// If work is not undone, a [dedup.Final] error leaves its message done, and so does the handler's
// acknowledgement in a batch that then fails. Otherwise a final error counts as [Permanent].
type Transactor interface {
	RollsBack() bool
}

// A Checker returns an error if no call with these options can succeed. A consumer then refuses
// to start, where it would otherwise hold each message for ever.
type Checker interface {
	Check(opts ...dedup.CallOption) error
}

// batcherOf returns nil unless deduper's own OnceBatch may stand in for its Once.
func batcherOf(deduper Deduper) BatchDeduper {
	batcher, ok := deduper.(BatchDeduper)
	if !ok || embedsBatcher(reflect.TypeOf(deduper)) {
		return nil
	}
	return batcher
}

func embedsBatcher(t reflect.Type) bool {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t.Kind() != reflect.Struct {
		return false
	}
	type hasOnceBatch interface {
		OnceBatch(context.Context, []string, func(context.Context, dedup.Batch) error, ...dedup.CallOption) (dedup.Batch, error)
	}
	method := reflect.TypeFor[hasOnceBatch]()
	for field := range t.Fields() {
		if field.Anonymous && (field.Type.Implements(method) || reflect.PointerTo(field.Type).Implements(method)) {
			return true
		}
	}
	return false
}

func rollsBack(deduper Deduper) bool {
	transactor, ok := deduper.(Transactor)
	return !ok || transactor.RollsBack()
}
