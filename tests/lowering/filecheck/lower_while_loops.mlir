// CHECK-LABEL: @with_a_condition
// CHECK: torch.aten.lt.int %int0, %arg0
// CHECK: util.optimization_barrier
// CHECK: %[[FIRST:.*]] = torch_c.from_i1
// CHECK: torch.prim.Loop %arg0, %[[FIRST]], init(%arg0, %int0
// CHECK-NEXT: ^bb0(%{{.*}}: !torch.int, %{{.*}}: !torch.int, %[[TURN:.*]]: !torch.int):
// CHECK: %[[NEXT:.*]] = torch.aten.add.int %[[TURN]], %int1
// CHECK: torch.aten.lt.int %[[NEXT]], %arg0
// CHECK: torch.prim.Loop.condition %{{.*}}, iter(%[[TURN]], %[[NEXT]]
func.func @with_a_condition(%limit: !torch.int, %more: !torch.bool) -> !torch.int {
  %true = torch.constant.bool true
  %last = torch.prim.Loop %limit, %true, init(%limit) {
  ^bb0(%turn: !torch.int, %carried: !torch.int):
    torch.prim.Loop.condition %more, iter(%turn : !torch.int)
  } : (!torch.int, !torch.bool, !torch.int) -> !torch.int
  return %last : !torch.int
}

// -----
// CHECK-LABEL: @with_only_a_limit
// CHECK-NOT: util.optimization_barrier
// CHECK: return
func.func @with_only_a_limit(%limit: !torch.int) -> !torch.int {
  %true = torch.constant.bool true
  %last = torch.prim.Loop %limit, %true, init(%limit) {
  ^bb0(%turn: !torch.int, %carried: !torch.int):
    torch.prim.Loop.condition %true, iter(%turn : !torch.int)
  } : (!torch.int, !torch.bool, !torch.int) -> !torch.int
  return %last : !torch.int
}
