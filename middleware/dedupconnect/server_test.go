package dedupconnect_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/dedupconnect"
)

func TestNoPackageOfGRPCIsImported(t *testing.T) {
	out, err := exec.Command("go", "list", "-deps", ".").Output()
	must(t, err)
	if !strings.Contains(string(out), "connectrpc.com/connect\n") || strings.Contains(string(out), "google.golang.org/grpc") {
		t.Errorf("the imports are:\n%s", out)
	}
}

func TestReplaysWithinItsScope(t *testing.T) {
	onEachWire(t, func(s *shop) {
		s.start()
		s.want(s.call(keyed("k")), "run 1")
		for range 20 { // the client writes the map in a new order each time
			s.want(s.call(keyed("k")), "run 1 again")
		}
		s.want(s.call(keyed("other")), "run 2")
		s.want(s.call(keyed("k", "User", "bob")), "run 3")
		s.want(s.callTo(cancel, keyed("k")), "run 4")
	})
}

func TestARetryMayChangeItsProtocolAndCodec(t *testing.T) {
	s := newShop(t)
	s.start()
	s.want(s.call(keyed("k")), "run 1")
	for _, s.wire = range wires {
		s.want(s.call(keyed("k")), "run 1 again")
	}
}

func TestRefusals(t *testing.T) {
	onEachWire(t, func(s *shop) {
		s.start()
		s.want(s.call(order()), "invalid_argument MISSING_KEY")
		s.want(s.errorOf(order()).Message(), `this call needs an idempotency key in the header "Idempotency-Key"`)
		s.want(s.call(keyed(strings.Repeat("k", 256))), "invalid_argument INVALID_KEY")
		s.want(s.call(keyed("a", "Idempotency-Key", "b")), "invalid_argument INVALID_KEY")
		s.want(s.call(keyed("k", "User", "")), "unauthenticated UNKNOWN_CALLER")

		s.want(s.call(keyed("k", "Host", "a.test")), "run 1")
		s.want(s.call(keyed("k", "Host", "b.test")), "invalid_argument MISMATCH")
		changed := keyed("k", "Host", "a.test")
		delete(changed.Msg.Fields, "tea")
		s.want(s.call(changed), "invalid_argument MISMATCH")

		must(s, s.guard.Close())
		s.want(s.call(keyed("new")), "unavailable UNAVAILABLE")
	})
}

// hold makes handlers wait for release. One that finds its context ended then fails, as after an effect that it could not confirm.
func (s *shop) hold() (began <-chan struct{}, release func()) {
	beginning, released := make(chan struct{}, 100), make(chan struct{})
	s.work = func(ctx context.Context, _ *response) error {
		beginning <- struct{}{}
		<-released
		return ctx.Err()
	}
	return beginning, sync.OnceFunc(func() { close(released) })
}

func TestADuplicateInFlightIsToldWhenToReturn(t *testing.T) {
	onEachWire(t, func(s *shop) {
		began, release := s.hold()
		s.start(dedupconnect.RetryAfter(7 * time.Second))
		var first sync.WaitGroup
		first.Go(func() { s.want(s.call(keyed("k")), "run 1") })
		<-began
		s.want(s.call(keyed("k")), "aborted IN_FLIGHT")
		s.want(own(s.errorOf(keyed("k")).Meta()), "map[Grpc-Retry-Pushback-Ms:[7000]]")
		release()
		first.Wait()
	})
}

func TestDuplicatesThatWaitAllGetTheOneResponse(t *testing.T) {
	onEachWire(t, func(s *shop) {
		s.start(dedupconnect.Wait(time.Minute))
		var callers sync.WaitGroup
		for range 20 {
			callers.Go(func() { s.want(strings.TrimSuffix(s.call(keyed("k")), " again"), "run 1") })
		}
		callers.Wait()
	})
}

func TestAResponseThatIsTooLargeKeepsItsKey(t *testing.T) {
	s := newShop(t)
	s.work = func(_ context.Context, resp *response) error {
		resp.Msg.Value = strings.Repeat("x", dedup.MaxResult)
		return nil
	}
	s.start()
	s.want(fmt.Sprint(len(s.call(keyed("k")))), fmt.Sprint(dedup.MaxResult))
	s.want(s.call(keyed("k")), "already_exists NO_RESPONSE")
}

func TestAnOuterInterceptorGetsTheGeneratedMessageInAReplay(t *testing.T) {
	s := newShop(t)
	s.outer = []connect.HandlerOption{connect.WithInterceptors(around(func(ctx context.Context, req connect.AnyRequest, next connect.UnaryFunc) (connect.AnyResponse, error) {
		resp, err := next(ctx, req)
		resp.Any().(*wrapperspb.StringValue).Value += ", seen"
		return resp, err
	}))}
	s.start()
	s.want(s.call(keyed("k")), "run 1, seen")
	s.want(s.call(keyed("k")), "run 1, seen again")
}

func TestAServiceWithoutGeneratedCodeIsReplayedByItsSchema(t *testing.T) {
	method := fileOf(`name: "dynamic.proto" package: "dynamic" dependency: "google/protobuf/struct.proto"
		message_type { name: "Receipt" field { name: "text" number: 1 type: TYPE_STRING label: LABEL_OPTIONAL } }
		service { name: "Shop" method { name: "Place" input_type: ".google.protobuf.Struct" output_type: ".dynamic.Receipt" } }`).Services().Get(0).Methods().Get(0)
	for want, schema := range map[string]any{"run 1 again": method, "already_exists NO_RESPONSE": nil} {
		s := newShop(t)
		s.listen(connect.NewUnaryHandlerSimple(place, func(context.Context, *structpb.Struct) (*dynamicpb.Message, error) {
			receipt := dynamicpb.NewMessage(method.Output())
			receipt.Set(method.Output().Fields().Get(0), protoreflect.ValueOfString(fmt.Sprint("run ", s.runs.Add(1))))
			return receipt, nil
		}, connect.WithSchema(schema), connect.WithInterceptors(dedupconnect.NewInterceptor(s.guard, user))))
		s.want(s.call(keyed("k")), "run 1")
		s.want(s.call(keyed("k")), want)
	}
}

func TestWhatPassesThrough(t *testing.T) {
	s := newShop(t)
	once := connect.WithInterceptors(dedupconnect.NewInterceptor(s.guard, user))
	const marked, health, watch = "/unknown.Shop/Look", "/grpc.health.v1.Health/Check", "/test.Shop/Watch"
	mux := http.NewServeMux()
	mux.Handle(look, connect.NewUnaryHandler(look, s.handle, once))
	mux.Handle(health, connect.NewUnaryHandler(health, s.handle, once))
	mux.Handle(marked, connect.NewUnaryHandler(marked, s.handle, once, connect.WithIdempotency(connect.IdempotencyNoSideEffects)))
	mux.Handle(watch, connect.NewServerStreamHandler(watch, func(_ context.Context, _ *request, stream *connect.ServerStream[wrapperspb.StringValue]) error {
		return stream.Send(wrapperspb.String("news"))
	}, once))
	s.listen(mux)
	for i, procedure := range []string{look, health, marked} {
		s.want(s.callTo(procedure, order()), fmt.Sprint("run ", i+1))
	}
	stream, err := s.client(watch).CallServerStream(t.Context(), order())
	must(t, err)
	defer stream.Close()
	if !stream.Receive() {
		t.Errorf("the stream ended with %v", stream.Err())
	}
}

func TestEachInterceptorDoesNothingOnTheOthersSide(t *testing.T) {
	s := newShop(t)
	s.work = func(context.Context, *response) error { return failure(connect.CodeUnavailable) }
	s.clientOptions = []connect.ClientOption{connect.WithInterceptors(dedupconnect.NewInterceptor(s.guard, dedupconnect.Everyone))}
	s.startWith(dedupconnect.NewClientInterceptor(dedupconnect.RetryFor(time.Second)))
	s.want(s.call(order()), "unavailable")
	s.want(fmt.Sprint(s.runs.Load()), "1")
}

func TestOptions(t *testing.T) {
	s := newShop(t)
	fromField := func(_ context.Context, req connect.AnyRequest) string {
		return req.Any().(*structpb.Struct).GetFields()["id"].GetStringValue()
	}
	s.start(dedupconnect.Methods(place), dedupconnect.KeyFrom(fromField), dedupconnect.OptionalKey(), dedupconnect.AnyHost())
	withID := func(host string) *request {
		req := order("Host", host)
		req.Msg.Fields["id"] = structpb.NewStringValue("k")
		return req
	}
	s.want(s.call(withID("a.test")), "run 1")
	s.want(s.call(withID("b.test")), "run 1 again")
	s.want(s.callTo(cancel, withID("a.test")), "run 2")
	s.want(s.callTo(cancel, withID("a.test")), "run 3")
	s.want(s.call(keyed("k")), "run 4")
	s.want(s.call(keyed("k")), "run 5")
}

func TestWrongArguments(t *testing.T) {
	g := storetest.Open(t, "memory://")
	for want, wrong := range map[string]func(){
		"the Guard is nil":               func() { dedupconnect.NewInterceptor(nil, user) },
		"the Caller is nil":              func() { dedupconnect.NewInterceptor(g, nil) },
		"Resumable does not go":          func() { dedupconnect.NewInterceptor(g, user, dedupconnect.Resumable(), dedupconnect.OptionalKey()) },
		`method "/test.Shop/Plaec"`:      func() { dedupconnect.Methods("/test.Shop/Plaec") },
		`method "/test.Shop/Watch"`:      func() { dedupconnect.Methods("/test.Shop/Watch") },
		"code_17 is not the code":        func() { dedupconnect.FinalCodes(17) },
		"the function of KeyFrom is nil": func() { dedupconnect.KeyFrom(nil) },
		"Retention is 0s":                func() { dedupconnect.Retention(0) },
		"RetryFor is -1ns":               func() { dedupconnect.RetryFor(-1) },
	} {
		if got := storetest.PanicOf(wrong); !strings.HasPrefix(got, "dedupconnect: ") || !strings.Contains(got, want) {
			t.Errorf("the panic is %q, want %q", got, want)
		}
	}
}

func TestAUsersTestNeedsNoServer(t *testing.T) {
	s := newShop(t)
	next := func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
		return s.handle(ctx, req.(*request))
	}
	once := dedupconnect.NewInterceptor(s.guard, dedupconnect.Everyone).WrapUnary(next)
	for range 2 {
		resp, err := once(t.Context(), keyed("k"))
		must(t, err)
		s.want(resp.Any().(*wrapperspb.StringValue).GetValue(), "run 1")
	}
	if _, err := once(t.Context(), order()); !errors.As(err, new(*connect.Error)) {
		t.Errorf("a call without a key got %v", err)
	}
}
