package conformance_test

import (
	"bytes"
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/conformance"
)

// A patcher makes patches out of a memory store's plain calls, with the mistakes that are set.
type patcher struct {
	records                                           *memory.Store
	ignoresHead, ignoresTTL, keepsEnd, checksThenSets bool
}

func (p patcher) open(context.Context) (backend.Store, error) {
	return storekit.New(storekit.Config{Send: p.send, InProcess: true, PatchFrom: 1}), nil
}

func (p patcher) send(ctx context.Context, ops []*storekit.Op) error {
	switch op := ops[0]; {
	case op.Patch != nil:
		op.Current, op.Err = p.patch(ctx, op)
	case op.Kind == storekit.Create:
		op.Current, op.Err = p.records.Create(ctx, op.Key, op.Value, op.TTL)
	default: // the checks of patches make no other call
		op.Current, op.Err = p.records.Get(ctx, op.Key)
	}
	return nil
}

func (p patcher) patch(ctx context.Context, op *storekit.Op) ([]byte, error) {
	old, err := p.records.Get(ctx, op.Key)
	switch {
	case op.Kind == storekit.Swap && bytes.HasPrefix(old, op.Value):
		return op.Value, nil
	case old == nil || !p.ignoresHead && !bytes.HasPrefix(old, op.Old):
		return old, err
	case op.Kind == storekit.Delete:
		return p.records.Delete(ctx, op.Key, old)
	}
	value, ttl := op.Patch.Apply(bytes.Clone(old)), op.TTL
	if p.keepsEnd && len(value) < len(old) {
		value = append(value, old[len(value):]...)
	}
	if p.ignoresTTL {
		ttl = time.Hour
	}
	if p.checksThenSets {
		roundTrip()
		_, err = put(ctx, p.records, op.Key, value, ttl)
		return op.Value, err
	}
	current, err := p.records.Swap(ctx, op.Key, old, value, ttl)
	if bytes.Equal(current, value) {
		return op.Value, nil
	}
	return current, err
}

func TestSuiteFailsBrokenPatchesAndPassesSoundOnes(t *testing.T) {
	for name, broken := range map[string]struct {
		patcher
		caughtBy string
	}{
		"the head is not compared": {patcher{ignoresHead: true}, "patch/values"},
		"a value never shrinks":    {patcher{keepsEnd: true}, "patch/values"},
		"the TTL is not set":       {patcher{ignoresTTL: true}, "patch/ttls"},
		"check, then set":          {patcher{checksThenSets: true}, "patch/race"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				broken.records = memory.New(memory.Options{})
				defer broken.records.Close()
				sound := patcher{records: broken.records}
				if err := conformance.CheckOnly(t.Context(), conformance.Config{Open: sound.open}, broken.caughtBy); err != nil {
					t.Errorf("without the mistake: %v", err)
				}
				if conformance.CheckOnly(t.Context(), conformance.Config{Open: broken.open}, broken.caughtBy) == nil {
					t.Errorf("%s passed", broken.caughtBy)
				}
			})
		})
	}
}
