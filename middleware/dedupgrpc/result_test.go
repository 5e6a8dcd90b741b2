package dedupgrpc_test

import (
	"context"
	"errors"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/gofeaturespb"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/internal/storetest"
)

// These tests are of dedup.Do. They are here so that the users of package dedup need not download protobuf.

// replayOf returns what a duplicate gets for message, which has been in use and so has its internal fields set.
func replayOf[M proto.Message](t *testing.T, message M) (M, error) {
	message.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 999, protowire.VarintType), 1))
	storetest.Must(t, storetest.ErrOf(proto.Marshal(message)))
	g := storetest.New(t, memory.New(memory.Options{}))
	work := func(context.Context) (M, error) { return message, nil }
	storetest.Must(t, storetest.ErrOf(dedup.Do(t.Context(), g, "k", work)))
	again, err := dedup.Do(t.Context(), g, "k", work)
	return again.Value, err
}

func TestAProtocolBufferIsAResultOfDo(t *testing.T) {
	if got, err := replayOf(t, &durationpb.Duration{Seconds: 5}); err != nil || got.GetSeconds() != 5 {
		t.Errorf("the replay is %v, %v", got, err)
	}
	if got, err := replayOf(t, &emptypb.Empty{}); err != nil || got == nil {
		t.Errorf("the replay of an empty message is %v, %v", got, err)
	}
}

func TestAProtocolBufferIsNotReplayedWithoutItsExtensions(t *testing.T) {
	message := &descriptorpb.FeatureSet{}
	proto.SetExtension(message, gofeaturespb.E_Go, &gofeaturespb.GoFeatures{LegacyUnmarshalJsonEnum: new(true)})
	if got, err := replayOf(t, message); !errors.Is(err, dedup.ErrNoResult) {
		t.Errorf("the replay is %v, %v", got, err)
	}
}
