package bench

import (
	"context"
	"crypto/rand"
	"errors"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/all"
	"github.com/dedup/dedup/internal/storetest"
)

var (
	must, errOf = storetest.Must, storetest.ErrOf

	result = make([]byte, 128)

	errUnexpected = errors.New("a call had another outcome than the benchmark expects")
)

func expect(outcome bool, err error) error {
	if err == nil && !outcome {
		return errUnexpected
	}
	return err
}

// owner is what a hand-written lock stores.
func owner() string {
	var value [16]byte
	rand.Read(value[:])
	return string(value[:])
}

func acquire(g *dedup.Guard) call {
	window := dedup.TTL(ttl)
	return func(ctx context.Context, key string) error {
		_, err := g.Acquire(ctx, key, window)
		return err
	}
}

func produce(context.Context) ([]byte, error) { return result, nil }

func firstDo(g *dedup.Guard) call {
	return func(ctx context.Context, key string) error {
		r, err := dedup.Do(ctx, g, key, produce)
		return expect(r.Ran && r.RecordErr == nil, err)
	}
}
