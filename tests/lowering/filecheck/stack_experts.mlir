// CHECK-LABEL: @a_weight
// CHECK: %[[ROWS:.*]] = torch.operator "anychip.weight"() {key = "w.rows"{{.*}} -> !torch.vtensor<[6,4],f32>
// CHECK: "anychip.grouped_linear"(%arg0, %[[ROWS]],
!x = !torch.vtensor<[5,1,4],f32>
!stacked = !torch.vtensor<[3,2,4],f32>
!matrix = !torch.vtensor<[6,4],f32>
!chosen = !torch.vtensor<[5,2],si32>
!y = !torch.vtensor<[5,2,2],f32>
func.func @a_weight(%x: !x, %chosen: !chosen) -> !y {
  %none = torch.constant.none
  %zero = torch.constant.float 0.0
  %three = torch.constant.int 3
  %four = torch.constant.int 4
  %six = torch.constant.int 6
  %gate = torch.constant.str "none"
  %silu = torch.constant.str "silu"
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !stacked
  %shape = torch.prim.ListConstruct %six, %four : (!torch.int, !torch.int) -> !torch.list<int>
  %matrix = torch.aten.view %w, %shape : !stacked, !torch.list<int> -> !matrix
  %y = torch.operator "anychip.grouped_linear"(%x, %matrix, %none, %chosen, %none, %three, %gate, %silu, %zero, %zero)
      : (!x, !matrix, !torch.none, !chosen, !torch.none, !torch.int, !torch.str, !torch.str, !torch.float, !torch.float) -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: @an_input
// CHECK: %[[VIEW:.*]] = torch.aten.view %arg2
// CHECK: "anychip.grouped_linear"(%arg0, %[[VIEW]],
!x = !torch.vtensor<[5,1,4],f32>
!stacked = !torch.vtensor<[3,2,4],f32>
!matrix = !torch.vtensor<[6,4],f32>
!chosen = !torch.vtensor<[5,2],si32>
!y = !torch.vtensor<[5,2,2],f32>
func.func @an_input(%x: !x, %chosen: !chosen, %w: !stacked) -> !y {
  %none = torch.constant.none
  %zero = torch.constant.float 0.0
  %three = torch.constant.int 3
  %four = torch.constant.int 4
  %six = torch.constant.int 6
  %gate = torch.constant.str "none"
  %silu = torch.constant.str "silu"
  %shape = torch.prim.ListConstruct %six, %four : (!torch.int, !torch.int) -> !torch.list<int>
  %matrix = torch.aten.view %w, %shape : !stacked, !torch.list<int> -> !matrix
  %y = torch.operator "anychip.grouped_linear"(%x, %matrix, %none, %chosen, %none, %three, %gate, %silu, %zero, %zero)
      : (!x, !matrix, !torch.none, !chosen, !torch.none, !torch.int, !torch.str, !torch.str, !torch.float, !torch.float) -> !y
  return %y : !y
}
