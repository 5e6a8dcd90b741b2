package patch

import (
	"bytes"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestAPatchTurnsAnyValueIntoAnyOther(t *testing.T) {
	// With so few different pieces, many are empty, repeated or in another order.
	body := rapid.SliceOfN(rapid.SliceOfN(rapid.ByteRange('a', 'b'), 0, 2), 0, 8)
	rapid.Check(t, func(t *rapid.T) {
		from := append(Pieces{[]byte("old")}, body.Draw(t, "from")...)
		to := append(Pieces{[]byte("new")}, body.Draw(t, "to")...)
		p := Between(from, to)
		if got := p.Apply(bytes.Clone(from.Join())); !bytes.Equal(got, to.Join()) || !to.Equal(got) || from.Equal(got) {
			t.Fatalf("%+v gave %q", p.Edits, got)
		}
		end := len(from.Head())
		for _, edit := range p.Edits {
			if edit.Offset < end {
				t.Fatalf("%+v overlap, or touch the head", p.Edits)
			}
			end = edit.Offset + edit.Remove
		}
	})
}

func TestAPatchInsertsOnlyTheNewPieces(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		from, to, added := Pieces{[]byte("old")}, Pieces{[]byte("new")}, Pieces{}
		for i, fate := range rapid.SliceOfN(rapid.SampledFrom([]string{"kept", "removed", "added"}), 0, 20).Draw(t, "fates") {
			piece := []byte{byte(i)}
			if fate != "added" {
				from = append(from, piece)
			}
			if fate != "removed" {
				to = append(to, piece)
			}
			if fate == "added" {
				added = append(added, piece)
			}
		}
		var inserted []byte
		for _, edit := range Between(from, to).Edits {
			inserted = slices.Concat(inserted, edit.Insert)
		}
		if !added.Equal(inserted) {
			t.Fatalf("it inserts %v, and only %v are new", inserted, added)
		}
	})
}
