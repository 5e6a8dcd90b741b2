package dedupwatermill_test

import (
	"context"
	"encoding/hex"
	"slices"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"pgregory.net/rapid"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/deduptest"
	"github.com/dedup/dedup/internal/storetest"
)

// These are the stored format. Users have such records in their stores: never change one to make a test pass.
const (
	goldenKey     = "9:watermill,7:billing,6:charge,6:orders,2:m1,"
	goldenOutputs = "01" +
		"02 7231  02  01 61 01 31  01 62 00  04 70616964" + // "r1", with a=1 and an empty b, and the payload "paid"
		"00 00 00" // no UUID, metadata or payload
)

func goldenMessages() outputs {
	first := message.NewMessage("r1", []byte("paid"))
	first.Metadata = message.Metadata{"b": "", "a": "1"}
	return outputs{first, message.NewMessage("", nil)}
}

func produce(produced outputs) message.HandlerFunc {
	return func(*message.Message) (outputs, error) { return produced, nil }
}

func areEqual(a, b outputs) bool { return slices.EqualFunc(a, b, (*message.Message).Equals) }

// plant stores a result under goldenKey, unless there is one, and returns the result that stands.
func plant(t *testing.T, guard *dedup.Guard, inHex string) (standingInHex string) {
	data, err := hex.DecodeString(strings.ReplaceAll(inHex, " ", ""))
	must(t, err)
	result, err := dedup.Do(t.Context(), guard, goldenKey, func(context.Context) ([]byte, error) { return data, nil })
	must(t, err)
	return hex.EncodeToString(result.Value)
}

func TestGoldenRecords(t *testing.T) {
	for stored, messages := range map[string]outputs{goldenOutputs: goldenMessages(), "": nil} {
		written := deduptest.New(t).Guard
		wantHandled(t, ours(written)(produce(messages)), m1())
		if got := plant(t, written, "ff"); got != strings.ReplaceAll(stored, " ", "") {
			t.Errorf("%q is stored, want %q", got, stored)
		}

		read := deduptest.New(t).Guard
		plant(t, read, stored)
		if got := wantHandled(t, ours(read)(failWith(errBroken)), m1()); !areEqual(got, messages) {
			t.Errorf("%q is read as %+v", stored, got)
		}
	}
}

func TestUnreadableOutputsAreNeverTakenForNone(t *testing.T) {
	for _, stored := range []string{
		"02 00 00 00",                   // a later version
		"01 05 61",                      // a UUID that is cut short
		"01 00 00",                      // no payload
		"01 00 00 00 80",                // half a size
		"01 00 ffffffffffffffff7f 0000", // more metadata than there are bytes
	} {
		simulate(t, func(t *testing.T, f *deduptest.Fixture) {
			plant(t, f.Guard, stored)
			wantRefused(t, ours(f.Guard)(succeed), m1(), dedup.ErrNoResult)
		})
	}
}

func TestAnyOutputsAreReplayedAsTheyWere(t *testing.T) {
	guard := storetest.Open(t, "memory://")
	text := rapid.Map(rapid.SliceOfN(rapid.Byte(), 0, 200), func(b []byte) string { return string(b) })
	output := rapid.Custom(func(t *rapid.T) *message.Message {
		msg := message.NewMessage(text.Draw(t, "UUID"), []byte(text.Draw(t, "payload")))
		msg.Metadata = rapid.MapOfN(text, text, 0, 4).Draw(t, "metadata")
		return msg
	})
	id := ""
	rapid.Check(t, func(t *rapid.T) {
		id += "x"
		want := rapid.SliceOfN(output, 0, 4).Draw(t, "outputs")
		_, _ = ours(guard)(produce(want))(message.NewMessageWithContext(routed, id, nil))
		for range 2 {
			got, err := ours(guard)(failWith(errBroken))(message.NewMessageWithContext(routed, id, nil))
			if err != nil || !areEqual(got, want) {
				t.Fatalf("got %+v and %v", got, err)
			}
			for _, msg := range got {
				clear(msg.Payload) // as a publisher may
				if cap(msg.Payload) > len(msg.Payload) {
					t.Fatal("an append to a payload would overwrite what follows it")
				}
			}
		}
	})
}

func TestLargeOutputs(t *testing.T) {
	t.Run("are kept at 500 KiB", func(t *testing.T) {
		large := outputs{message.NewMessage("r1", make([]byte, 500<<10))}
		handle := ours(deduptest.New(t).Guard)(inTurn(produce(large), failWith(errBroken)).handle)
		for range 2 {
			if !areEqual(wantHandled(t, handle, m1()), large) {
				t.Error("the outputs differ")
			}
		}
	})
	t.Run("are published once beyond the limit, and a duplicate says so", func(t *testing.T) {
		simulate(t, func(t *testing.T, f *deduptest.Fixture) {
			large := outputs{message.NewMessage("r1", make([]byte, dedup.MaxResult))}
			handler := inTurn(produce(large))
			if !areEqual(wantHandled(t, ours(f.Guard)(handler.handle), m1()), large) {
				t.Error("the outputs differ")
			}
			wantRefused(t, ours(f.Guard)(handler.handle), m1(), dedup.ErrNoResult)
			handler.wantRuns(t, 1)
		})
	})
}

func TestANilOutputIsRefused(t *testing.T) {
	simulate(t, func(t *testing.T, f *deduptest.Fixture) {
		handle := ours(f.Guard)(inTurn(produce(outputs{nil}), succeed).handle)
		wantRefused(t, handle, m1(), dedup.ErrInvalid)
		wantHandled(t, handle, m1())
	})
}

func TestAnOutputKeepsTheValuesOfItsContext(t *testing.T) {
	handle := ours(deduptest.New(t).Guard)(receipt)
	for range 2 {
		ctx := wantHandled(t, handle, m1())[0].Context()
		if ctx.Err() != nil || message.HandlerNameFromCtx(ctx) != "charge" {
			t.Errorf("the context has the error %v, and the handler's name %q", ctx.Err(), message.HandlerNameFromCtx(ctx))
		}
	}
}
