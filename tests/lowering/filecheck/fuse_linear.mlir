// GPT-2 keeps its weights as [inputs, outputs].
// CHECK-LABEL: @weight_is_transposed_once
// CHECK: %[[W:.*]] = torch.operator "anychip.weight"() {key = "w.T"{{.*}} -> !torch.vtensor<[5,3],f32>
// CHECK: "anychip.linear"(%arg0, %[[W]], %arg1, %none
!x = !torch.vtensor<[2,3],f32>
!w = !torch.vtensor<[3,5],f32>
!b = !torch.vtensor<[5],f32>
!y = !torch.vtensor<[2,5],f32>
func.func @weight_is_transposed_once(%x: !x, %b: !b) -> !y {
  %1 = torch.constant.int 1
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !w
  %y = torch.aten.addmm %b, %x, %w, %1, %1 : !b, !x, !w, !torch.int, !torch.int -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: @a_matrix_for_each_item
// CHECK-NOT: anychip.linear
!t = !torch.vtensor<[2,3,3],f32>
func.func @a_matrix_for_each_item(%x: !t) -> !t {
  %y = torch.aten.matmul %x, %x : !t, !t -> !t
  return %y : !t
}
