package batchtest

import (
	"bytes"
	"crypto/rand"
	"strconv"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/patch"
)

// PatchesActInOrder is [ActsInOrder] for a store that takes patches. Its batches mix those with plain calls.
func PatchesActInOrder(t *testing.T, send Send) {
	anyBody := rapid.SliceOfN(rapid.SampledFrom([][]byte{{0}, {'a'}, []byte("\xff' "), []byte("a longer piece")}), 0, 5)
	rapid.Check(t, func(t *rapid.T) {
		prefix, model := "dedup:"+rand.Text(), map[string][]byte{}
		versions := make([]patch.Pieces, 3)
		for i := range versions {
			versions[i] = append(patch.Pieces{[]byte("head " + strconv.Itoa(i))}, anyBody.Draw(t, "body")...)
		}
		anyOp := rapid.Custom(func(t *rapid.T) dispatch.Op {
			key := prefix + strconv.Itoa(rapid.IntRange(0, 3).Draw(t, "key"))
			i := rapid.IntRange(0, len(versions)-1).Draw(t, "version")
			from, to := versions[i], versions[(i+1)%len(versions)]
			return rapid.SampledFrom([]dispatch.Op{
				{Kind: dispatch.Create, Key: key, Value: from.Join(), TTL: time.Hour},
				{Kind: dispatch.Swap, Key: key, Old: from.Head(), Value: to.Head(), Patch: patch.Between(from, to), TTL: time.Hour},
				{Kind: dispatch.Get, Key: key},
				{Kind: dispatch.Swap, Key: key, Old: from.Join(), Value: to.Join(), TTL: time.Hour},
				{Kind: dispatch.Delete, Key: key, Old: from.Head(), Patch: patch.Between(from, nil)},
			}).Draw(t, "op")
		})
		for _, ops := range rapid.SliceOfN(rapid.SliceOfN(anyOp, 1, 12), 2, 4).Draw(t, "batches") {
			for i, c := range send(t.Context(), ops...) {
				if want := applyWhole(model, c); c.Err != nil || !bytes.Equal(c.Current, want) {
					t.Fatalf("call %d gave %q, %v; want %q", i, c.Current, c.Err, want)
				}
			}
		}
	})
}

// applyWhole does what a patch stands for, with whole values, and returns the answer.
func applyWhole(records map[string][]byte, op *dispatch.Op) (current []byte) {
	old, value := op.Old, op.Value
	if op.Patch != nil {
		from, to := patch.Values(op.Patch)
		old = from.Join()
		if to != nil {
			value = to.Join()
		}
	}
	if op.Kind != dispatch.Get && bytes.Equal(records[op.Key], old) {
		records[op.Key] = value
	}
	if bytes.Equal(records[op.Key], value) {
		return op.Value
	}
	return records[op.Key]
}
