// Package gogo_test runs dedupgrpc with code that gogo/protobuf has generated. It is not in the root module, whose users need no gogo.
package gogo_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"reflect"
	"sync/atomic"
	"testing"
	"time"

	gogo "github.com/gogo/protobuf/proto"
	"github.com/gogo/protobuf/types"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/integration/gogo/currentpb"
	pb "github.com/dedup/dedup/integration/gogo/shoppb"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/dedupgrpc"
)

func TestMain(m *testing.M) { storetest.Main(m) }

var (
	must  = storetest.Must
	quiet = dedupgrpc.Logger(slog.New(slog.DiscardHandler))

	due    = time.Date(2020, 2, 3, 4, 5, 6, 7, time.UTC)
	counts = map[string]int64{"tea": 1, "milk": 2, "jam": 3, "": 4}
	line   = pb.Line{Notes: map[string]string{"a": "1", "b": "2", "c": "3"}}
	order  = &pb.Order{
		Counts: counts, First: line, More: []*pb.Line{{}, &line}, ByShelf: map[int32]*pb.Line{-1: &line, 0: {}, 1: &line},
		Gift: &pb.Order_Wrapped{Wrapped: &line}, Due: due,
	}
	plainOrder = &pb.PlainOrder{Counts: counts, Gift: &pb.PlainOrder_Card{Card: "love"}, Line: &line}
)

// A shop answers with the request.
type shop struct{ runs atomic.Int32 }

func echo[M any](s *shop, req M) M {
	s.runs.Add(1)
	return req
}

func (s *shop) Place(_ context.Context, req *pb.Order) (*pb.Order, error)   { return echo(s, req), nil }
func (s *shop) Price(_ context.Context, req *pb.Priced) (*pb.Priced, error) { return echo(s, req), nil }
func (s *shop) PlacePlain(_ context.Context, req *pb.PlainOrder) (*pb.PlainOrder, error) {
	return echo(s, req), nil
}
func (s *shop) DatePlain(_ context.Context, req *pb.PlainDated) (*pb.PlainDated, error) {
	return echo(s, req), nil
}
func (s *shop) PricePlain(_ context.Context, req *pb.PlainPriced) (*pb.PlainPriced, error) {
	return echo(s, req), nil
}
func (s *shop) Look(_ context.Context, req *pb.PlainOrder) (*pb.PlainOrder, error) {
	return echo(s, req), nil
}

func (s *shop) register(server *grpc.Server) { pb.RegisterShopServer(server, s) }

// gogoCodec is what a program uses for the messages that gRPC's own codec cannot send.
type gogoCodec struct{}

func (gogoCodec) Name() string                       { return "proto" }
func (gogoCodec) Marshal(v any) ([]byte, error)      { return gogo.Marshal(v.(gogo.Message)) }
func (gogoCodec) Unmarshal(data []byte, v any) error { return gogo.Unmarshal(data, v.(gogo.Message)) }

func serve(t *testing.T, register func(*grpc.Server), opts ...grpc.ServerOption) *grpc.ClientConn {
	listener, server := bufconn.Listen(1<<20), grpc.NewServer(opts...)
	register(server)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	conn, err := grpc.NewClient("passthrough:///shop", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.ForceCodec(gogoCodec{})),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func once(g *dedup.Guard, opts ...dedupgrpc.Option) grpc.UnaryServerInterceptor {
	return dedupgrpc.UnaryServerInterceptor(g, func(context.Context) string { return "ann" }, append(opts, quiet)...)
}

func withKey(t *testing.T) context.Context {
	return metadata.AppendToOutgoingContext(t.Context(), "idempotency-key", "k")
}

func equal(a, b gogo.Message) bool {
	return reflect.TypeOf(a) == reflect.TypeOf(b) && textOf(a) == textOf(b)
}

// textOf has maps in order. gogo.Equal knows neither a time nor a customtype.
func textOf(m gogo.Message) string { return gogo.CompactTextString(m) }

// checkReplay sends req, then its retries to a server that has never run the handler, and then another request with the same key.
func checkReplay[M any, P interface {
	*M
	gogo.Message
}](t *testing.T, method string, req, other P, opts ...grpc.ServerOption) {
	t.Run(method, func(t *testing.T) {
		method = "/shop.Shop/" + method
		g, s := storetest.Open(t, "memory://"), &shop{}
		checkType := func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			resp, err := next(ctx, req)
			if _, ok := resp.(P); err == nil && !ok {
				t.Errorf("an outer interceptor gets a %T", resp)
			}
			return resp, err
		}
		start := func() *grpc.ClientConn {
			return serve(t, s.register, append(opts, grpc.ChainUnaryInterceptor(checkType, once(g, dedupgrpc.Methods(method))))...)
		}
		must(t, start().Invoke(withKey(t), method, req, P(new(M))))
		second := start()
		for range 30 {
			resp := P(new(M))
			if err := second.Invoke(withKey(t), method, req, resp); err != nil || !equal(resp, req) {
				t.Fatalf("a retry got %v, %v", resp, err)
			}
		}
		if err := second.Invoke(withKey(t), method, other, P(new(M))); status.Code(err) != codes.InvalidArgument || s.runs.Load() != 1 {
			t.Errorf("after %d runs, another request got %v", s.runs.Load(), err)
		}
		if p, err := dedupgrpc.Peek[P](t.Context(), g, "ann", method, "k"); err != nil || !equal(p.Value, req) {
			t.Errorf("Peek = %v, %v", p.Value, err)
		}
		if _, err := dedupgrpc.Peek[*pb.Sorted](t.Context(), g, "ann", method, "k"); !errors.Is(err, dedup.ErrNoResult) {
			t.Errorf("Peek with the wrong type = %v", err)
		}
	})
}

func TestReplayWithTheCodecOfGRPC(t *testing.T) {
	later := *order
	later.Due = due.Add(time.Nanosecond)
	checkReplay(t, "Place", order, &later)
	checkReplay(t, "place_plain", plainOrder, &pb.PlainOrder{Counts: counts})
}

func TestReplayWithTheCodecOfGogo(t *testing.T) {
	codec := grpc.ForceServerCodec(gogoCodec{})
	checkReplay(t, "Place", order, &pb.Order{Due: due}, codec)
	checkReplay(t, "Price", &pb.Priced{Price: pb.NewCents(5), Counts: counts}, &pb.Priced{Price: pb.NewCents(6), Counts: counts}, codec)
	checkReplay(t, "DatePlain", &pb.PlainDated{Due: &due}, &pb.PlainDated{Due: new(due.Add(time.Hour))}, codec)
	checkReplay(t, "PricePlain", &pb.PlainPriced{Price: pb.NewCents(5), Order: *plainOrder}, &pb.PlainPriced{Price: pb.NewCents(6), Order: *plainOrder}, codec)
}

func TestReplayOfAServiceThatIsWrittenByHand(t *testing.T) {
	const method = "/shop.ByHand/Place"
	s := &shop{}
	service := &grpc.ServiceDesc{ServiceName: "shop.ByHand", Methods: []grpc.MethodDesc{{
		MethodName: "Place",
		Handler: func(_ any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
			req := &pb.Order{}
			must(t, decode(req))
			return intercept(ctx, req, &grpc.UnaryServerInfo{FullMethod: method}, func(_ context.Context, req any) (any, error) { return echo(s, req), nil })
		},
	}}}
	register := func(server *grpc.Server) { server.RegisterService(service, nil) }
	intercept := grpc.UnaryInterceptor(once(storetest.Open(t, "memory://")))
	conn := serve(t, register, intercept)
	for _, conn := range []*grpc.ClientConn{conn, conn, serve(t, register, intercept, grpc.ForceServerCodec(gogoCodec{}))} {
		resp := &pb.Order{}
		if err := conn.Invoke(withKey(t), method, order, resp); err != nil || !equal(resp, order) || s.runs.Load() != 1 {
			t.Errorf("after %d runs, got %v, %v", s.runs.Load(), resp, err)
		}
	}
	// Bytes of a protocol buffer would be of no use to another codec.
	if err := conn.Invoke(withKey(t), method, order, &pb.Order{}, grpc.CallContentSubtype("json")); status.Code(err) != codes.AlreadyExists {
		t.Errorf("in JSON, got %v", err)
	}
}

// intercept calls the interceptor as a server would.
func intercept(t *testing.T, g *dedup.Guard, req any) error {
	ctx := metadata.NewIncomingContext(t.Context(), metadata.Pairs("idempotency-key", "k"))
	return storetest.ErrOf(once(g)(ctx, req, &grpc.UnaryServerInfo{FullMethod: "/a/B"}, func(context.Context, any) (any, error) { return &types.Empty{}, nil }))
}

func TestTheOrderOfAGoMapDoesNotCount(t *testing.T) {
	extended := &pb.Extended{}
	must(t, errors.Join(gogo.SetExtension(extended, pb.E_Colour, new("red")), gogo.SetExtension(extended, pb.E_Shape, new("round"))))
	inner := &types.Struct{Fields: map[string]*types.Value{"a": {}, "b": {}, "c": {}}}
	nested := &types.Struct{Fields: map[string]*types.Value{"x": {Kind: &types.Value_StructValue{StructValue: inner}}, "y": {}}}
	for _, req := range []any{extended, nested, &currentpb.Current{Line: &line}} {
		g := storetest.Open(t, "memory://")
		for range 100 {
			if err := intercept(t, g, req); err != nil {
				t.Fatalf("a retry of a %T got %v", req, err)
			}
		}
	}
}

// Records are stored with these fingerprints: the bytes of the protobuf module's deterministic encoding.
func TestFingerprintsThatAreStableStayAsTheyAre(t *testing.T) {
	for _, req := range []gogo.Message{
		&pb.Sorted{
			Texts: map[string]bool{"": true, "b": true, "aa": true}, Ints: map[int32]bool{-1: true, 0: true, 1: true, 129: true, 256: true},
			Zigzags: map[int64]bool{-2: true, -1: true, 1: true}, Uints: map[uint64]bool{1: true, 1 << 63: true},
			Fixeds: map[int32]bool{-1: true, 1: true, 256: true}, Bools: map[bool]bool{false: true, true: true},
		},
		&pb.Order{Counts: map[string]int64{"tea": 1}, Gift: &pb.Order_Wrapped{Wrapped: &pb.Line{}}, Due: due, XXX_unrecognized: []byte("\x78\x01\x70\x01")},
		&pb.PlainOrder{Counts: counts, Gift: &pb.PlainOrder_Card{Card: "love"}, Line: &pb.Line{}},
		&pb.PlainOrder{},
		&pb.PlainParcel{Labels: map[string][]byte{"empty": {}}}, // gogo leaves out this value, and the protobuf module does not
		&pb.PlainDated{},
	} {
		fingerprint, err := proto.MarshalOptions{Deterministic: true}.Marshal(protoadapt.MessageV2Of(req))
		must(t, err)
		g := storetest.Open(t, "memory://")
		must(t, intercept(t, g, req))
		if _, err := g.Once(t.Context(), dedup.Key("grpc", "ann", "/a/B", "k"), storetest.Nothing, dedup.Fingerprint(fingerprint)); err != nil {
			t.Errorf("%T: %v", req, err)
		}
	}
}

func TestAMethodWithoutSideEffectsNeedsNoKey(t *testing.T) {
	client := pb.NewShopClient(serve(t, new(shop).register, grpc.UnaryInterceptor(once(storetest.Open(t, "memory://")))))
	must(t, storetest.ErrOf(client.Look(t.Context(), plainOrder)))
	if _, err := client.PlacePlain(t.Context(), plainOrder); status.Code(err) != codes.InvalidArgument {
		t.Errorf("a method with side effects got %v", err)
	}
}

func TestAMistypedMethodDoesNotRunUnprotected(t *testing.T) {
	for name, want := range map[string]string{
		"/shop.Shop/Place":       "OK 1",
		"/shop.Other/Place":      "OK 1",
		"/shop.Shop/place_plain": "InvalidArgument 0",
		"/shop.Shop/place_plan":  "Internal 0",
		"/shop.Shop/PlacePlain":  "InvalidArgument 0",
		"/shop.shop/place_plain": "Internal 0",
	} {
		s := &shop{}
		conn := serve(t, s.register, grpc.UnaryInterceptor(once(storetest.Open(t, "memory://"), dedupgrpc.Methods(name))))
		_, err := pb.NewShopClient(conn).PlacePlain(t.Context(), plainOrder)
		if got := fmt.Sprint(status.Code(err), s.runs.Load()); got != want {
			t.Errorf("with Methods(%q), got %q", name, got)
		}
	}
}
