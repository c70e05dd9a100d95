package control

import (
	"context"
	"errors"
	"fmt"
	"sync"
)

// serveControl runs a link's requests on node, and closes node as soon as the link ends. They run one
// at a time, except that tallies have their own queue: a slow sync must not make the node seem silent.
func serveControl(l *link, node Node) {
	requests, tallies := make(chan *frame, maxInFlight), make(chan *frame, maxInFlight)
	var helpers sync.WaitGroup
	for _, queue := range []chan *frame{requests, tallies} {
		helpers.Go(func() {
			for request := range queue {
				l.send(execute(l.ctx, node, request))
			}
		})
	}
	helpers.Go(func() {
		for event := range node.Events() {
			if event.Kind != Broken {
				l.send(&frame{Event: &event})
			}
		}
		l.end(errors.New("the node stopped"))
	})
	l.run(func(request *frame) error {
		queue := requests
		if request.Method == "tally" {
			queue = tallies
		}
		select {
		case queue <- request:
			return nil
		default:
			return fmt.Errorf("more than %d requests at once", maxInFlight)
		}
	})
	close(requests)
	close(tallies)
	_ = node.Close() // Nobody is left to tell.
	helpers.Wait()
}

func execute(ctx context.Context, node Node, request *frame) *frame {
	reply := &frame{ID: request.ID}
	var err error
	switch request.Method {
	case "info":
		if request.Member == "" {
			reply.Info, err = node.Info(ctx)
		} else {
			reply.Info, err = node.Introduce(ctx, request.Member)
		}
	case "logs":
		reply.Logs, err = node.Logs(ctx)
	case "tally":
		err = node.RaiseTally(ctx, request.Epoch, request.Tally)
	case "fence":
		reply.Info, err = node.Fence(ctx, request.Epoch)
	case "attach":
		reply.Grants, err = node.Attach(ctx, request.Epoch, request.Workers)
	case "detach":
		err = node.Detach(ctx, request.Epoch)
	case "free":
		err = node.FreeRings(ctx, request.Epoch, request.Keep)
	case "zero":
		err = node.Zero(ctx, request.Epoch, request.Offset, request.Length)
	default:
		err = fmt.Errorf("%w %.32q", ErrUnknownRequest, request.Method)
	}
	reply.Error = newRemoteError(err)
	return reply
}
