package dedupconnect_test

import (
	"context"
	"fmt"
	"log"
	"net/http/httptest"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/middleware/dedupconnect"
)

func Example() {
	ctx := context.Background()
	guard, err := dedup.Open(ctx, "memory://")
	if err != nil {
		log.Panic(err)
	}
	defer guard.Close()

	orders := 0
	place := func(context.Context, *wrapperspb.StringValue) (*wrapperspb.StringValue, error) {
		orders++
		return wrapperspb.String(fmt.Sprint("order ", orders)), nil
	}
	// Generated code takes the same options, as in shopv1connect.NewOrdersHandler(orders, connect.WithInterceptors(once)).
	const procedure = "/shop.v1.Orders/Place"
	once := dedupconnect.NewInterceptor(guard, func(context.Context) string { return "ann" })
	server := httptest.NewServer(connect.NewUnaryHandlerSimple(procedure, place, connect.WithInterceptors(once)))
	defer server.Close()

	client := connect.NewClient[wrapperspb.StringValue, wrapperspb.StringValue](server.Client(), server.URL+procedure,
		connect.WithInterceptors(dedupconnect.NewClientInterceptor()))
	for _, key := range []string{"8e03978e", "8e03978e", ""} { // without a key, the client makes one
		req := connect.NewRequest(wrapperspb.String("tea"))
		req.Header().Set("Idempotency-Key", key)
		resp, err := client.CallUnary(ctx, req)
		if err != nil {
			log.Panic(err)
		}
		fmt.Println(resp.Msg.GetValue(), resp.Header().Values("Idempotent-Replayed"))
	}
	// Output:
	// order 1 []
	// order 1 [true]
	// order 2 []
}
